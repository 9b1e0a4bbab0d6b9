"""Multi-object tracking with camera-motion compensation, and counts over lines and in zones."""
