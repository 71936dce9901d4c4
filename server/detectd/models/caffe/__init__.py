"""Imports a prototxt and its caffemodel. `network.load_caffe` is the way in."""

from detectd.models.caffe import arithmetic, layout, ssd  # noqa: F401  they fill `layer.LAYERS`
