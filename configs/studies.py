"""Custom studies. Copy this file and run one: psyolo reproduce studies.py:nwd --data ..."""

import psyolo

# λ is the weight of CIoU in the box loss. With None, C is the training split's mean object size.
nwd = psyolo.Study.grid("ps-yolo-s", {"loss.nwd_lambda": [0.5, 0.25, 0.75], "loss.nwd_constant": [None, 32]})

prose = psyolo.Study.variants(
    "ps-yolo-s",
    [{"model.neck": "bifpn-prose"}, {"model.head": "gscd-prose"}, {"loss.nwd": False}],
    title="The paper's text against its tables",
)
