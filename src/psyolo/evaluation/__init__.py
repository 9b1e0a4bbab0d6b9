"""Detection metrics under the COCO, VisDrone and paper protocols, built on one matcher."""
