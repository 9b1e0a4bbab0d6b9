"""Necks: the features B2 to B5 to one feature map per detection level. Importing the package registers them.

A neck has `widths` and `strides`: the channel count and the stride of each output.
"""

from psyolo.models.necks import bifpn, fpn, pafpn  # noqa: F401
