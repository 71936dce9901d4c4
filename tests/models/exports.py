"""Tiny seeded networks that end as each family's exporter ends them, and the boxes they stand for.

The truth for each is worked out without detectd: by OpenCV's resizing and NMS, and by ONNX Runtime
on the file's own nodes.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

STRIDES = (8, 16)
CXCYWH = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@dataclass
class Recipe:
    """How the family's own library prepares an image, and filters its boxes."""

    colours: object = staticmethod(lambda rgb: rgb / 255)
    anchor: float | None = None  # None stretches; otherwise the share of padding before the image
    nms: float | None = None


class Net:
    def __init__(self, size=(64, 48), batch=1, dtype=TensorProto.FLOAT, shape=None):
        self.size, self.batch = size, batch
        self.nodes, self.constants, self.random = [], [], np.random.default_rng(0)
        shape = shape or (batch, 3, size[1], size[0])
        self.inputs = [helper.make_tensor_value_info("images", dtype, shape)]
        self.outputs, self.metadata, self.recipe = {}, {}, Recipe()
        self.corners = self.scores = ""  # [N, P, 4] in pixels of the input, and [N, P, classes]

    def op(self, type, *inputs, outputs=1, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value)
                array = array.astype("f4") if array.dtype.kind == "f" else array
                self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        made = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(type, names, made, **attributes))
        return made[0] if outputs == 1 else made

    def conv(self, x, channels, filters, stride=1, gain=2.0, bias=0.0):
        shape = (filters, channels, stride, stride)
        weight = self.random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
        return self.op("Conv", x, weight, np.full(filters, bias), strides=[stride] * 2)

    def dense(self, x, inputs, outputs):
        weight = self.random.normal(0, 1.5 / np.sqrt(inputs), (inputs, outputs))
        return self.op("Add", self.op("MatMul", x, weight), self.random.normal(0, 0.1, outputs))

    def levels(self, x="images", gain=4.0):
        """Yields each feature map of 8 channels, with its stride and its cells' positions."""
        channels = 3
        for stride, step in zip(STRIDES, (8, 2), strict=True):
            x = self.op("Tanh", self.conv(x, channels, 8, step, gain))
            channels, gain = 8, 2.0
            grid = np.meshgrid(*(np.arange(side // stride) for side in self.size))
            yield x, stride, np.stack(grid, axis=-1).astype(float)

    def reshape(self, x, *shape):
        return self.op("Reshape", x, [self.batch, *shape])

    def swap(self, x):
        return self.op("Transpose", x, perm=[0, 2, 1])

    def columns(self, x, start, end):
        return self.op("Slice", x, [start], [end], [2])

    def top_k(self, boxes, scores, classes, k):
        best, index = self.op("TopK", self.op("Flatten", scores), [k], outputs=2)
        rows = self.op("Unsqueeze", self.op("Div", index, classes), [2])
        picked = self.op("GatherElements", boxes, self.op("Tile", rows, [1, 1, 4]), axis=1)
        return {"labels": self.op("Mod", index, classes), "boxes": picked, "scores": best}

    def nms(self, boxes, scores, overlap):
        return self.op("NonMaxSuppression", boxes, self.swap(scores), [300], [overlap])

    def model(self, outputs=None):
        outputs = outputs or self.outputs
        ends = [helper.make_node("Identity", [x], [name]) for name, x in outputs.items()]
        values = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes + ends, "net", self.inputs, values, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        helper.set_model_props(model, self.metadata)
        return onnx.shape_inference.infer_shapes(model)

    def save(self, path):
        onnx.save(self.model(), path)
        return str(path)

    def expected(self, rgb, threshold):
        """Returns rows of x1, y1, x2, y2 in the image's pixels, score and class; best first."""
        canvas, size = np.array(self.size), np.array(rgb.shape[1::-1])
        fitted, corner = canvas, np.zeros(2, int)
        if self.recipe.anchor is not None:
            fitted = np.rint(size * (canvas / size).min()).astype(int)
            corner = ((canvas - fitted) * self.recipe.anchor).astype(int)
        pixels = np.full((*canvas[::-1], 3), 114, np.uint8)
        pixels[corner[1] :, corner[0] :][: fitted[1], : fitted[0]] = cv2.resize(rgb, fitted)
        corners, scores = self._run(self.recipe.colours(pixels))
        priors, classes = np.nonzero(scores > threshold)
        rows = np.column_stack([corners[priors], scores[priors, classes], classes])
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        if self.recipe.nms:
            boxes = np.column_stack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
            kept = (
                np.flatnonzero(mine)[
                    cv2.dnn.NMSBoxes(boxes[mine], rows[mine, 4], 0, self.recipe.nms)
                ]
                for mine in (rows[:, 5] == label for label in set(classes))
            )
            rows = rows[np.sort(np.concatenate(list(kept)))]
        fractions = (rows[:, :4] - np.tile(corner, 2)) / np.tile(fitted, 2)
        rows[:, :4] = fractions.clip(0, 1) * np.tile(size, 2)
        return rows

    def _run(self, pixels):
        model = self.model({"true_corners": self.corners, "true_scores": self.scores})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        images = np.stack([pixels] * self.batch)
        images = images if images.dtype == np.uint8 else images.astype("f4").transpose(0, 3, 1, 2)
        feeds = {x.name: np.ones((self.batch, 2), np.int64) for x in self.inputs[1:]}
        return (x[0] for x in session.run(None, feeds | {"images": images}))


def names(classes):
    return {"names": str({number: f"thing {number}" for number in range(classes)})}


def yolov8(classes, end="raw", net=None, start="images", **options):
    net = net or Net(**options)
    sides, logits, centres, strides = [], [], [], []
    for x, stride, cells in net.levels(start):
        sides.append(net.reshape(net.conv(x, 8, 4, gain=0.3, bias=1.5), 4, -1))
        logits.append(net.reshape(net.conv(x, 8, classes), classes, -1))
        centres.append(cells.reshape(-1, 2) + 0.5)
        strides += [float(stride)] * len(centres[-1])
    centres = np.concatenate(centres).T[None]
    before, after = net.op("Split", net.op("Concat", *sides, axis=2), [2, 2], axis=1, outputs=2)
    low, high = net.op("Sub", centres, before), net.op("Add", centres, after)
    corners = net.op("Concat", low, high, axis=1)
    scores = net.op("Sigmoid", net.op("Concat", *logits, axis=2))
    net.corners, net.scores = net.op("Mul", net.swap(corners), np.c_[strides]), net.swap(scores)
    if end in ("top-k", "nms"):
        net.corners = net.swap(net.op("Mul", corners, [strides]))
    net.metadata, net.recipe = names(classes), Recipe(anchor=0.5)
    if end == "top-k":
        net.outputs = net.top_k(net.corners, net.scores, classes, 30)
    elif end == "nms":
        net.outputs, net.recipe.nms = {"kept": net.nms(net.corners, net.scores, 0.3)}, 0.3
    else:
        middle, size = net.op("Div", net.op("Add", low, high), 2.0), net.op("Sub", high, low)
        boxes = net.op("Mul", net.op("Concat", middle, size, axis=1), [strides])
        net.outputs, net.recipe.nms = {"output0": net.op("Concat", boxes, scores, axis=1)}, 0.7
        if end == "masks":
            more = net.op("Tanh", net.op("Concat", *sides, axis=2))
            net.outputs = {"output0": net.op("Concat", boxes, scores, more, axis=1), "output1": x}
            net.metadata["task"] = "segment"
    return net


def _with_objectness(net, rows, decoded, classes):
    net.outputs = {"output": rows}
    net.corners = net.op("MatMul", decoded, CXCYWH)
    net.scores = net.op("Mul", net.columns(rows, 4, 5), net.columns(rows, 5, 5 + classes))
    return net


def yolov5(classes, **options):
    net, levels, width = Net(**options), [], 5 + classes
    for x, stride, cells in net.levels():
        y = net.reshape(net.conv(x, 8, 2 * width), 2, width, *cells.shape[:2])
        y = net.op("Sigmoid", net.op("Transpose", y, perm=[0, 1, 3, 4, 2]))
        xy, wh, rest = net.op("Split", y, [2, 2, 1 + classes], axis=4, outputs=3)
        xy = net.op("Mul", net.op("Add", net.op("Mul", xy, 2.0), cells - 0.5), float(stride))
        anchors = np.reshape([2.0, 3, 3, 2], (1, 2, 1, 1, 2)) * stride
        wh = net.op("Mul", net.op("Pow", net.op("Mul", wh, 2.0), 2.0), anchors)
        levels.append(net.reshape(net.op("Concat", xy, wh, rest, axis=4), -1, width))
    rows = net.op("Concat", *levels, axis=1)
    net.metadata, net.recipe = names(classes), Recipe(anchor=0.5, nms=0.45)
    return _with_objectness(net, rows, net.columns(rows, 0, 4), classes)


def yolox(classes, form="raw", **options):
    net, levels, grid, strides = Net(**options), [], [], []
    for x, stride, cells in net.levels(gain=4 / 255):
        scores = (net.op("Sigmoid", net.conv(x, 8, width)) for width in (1, classes))
        joined = net.op("Concat", net.conv(x, 8, 4, gain=0.5, bias=0.7), *scores, axis=1)
        levels.append(net.reshape(joined, 5 + classes, -1))
        grid += cells.reshape(-1, 2).tolist()
        strides += [[float(stride)]] * (len(grid) - len(strides))
    rows = net.swap(net.op("Concat", *levels, axis=2))
    xy = net.op("Mul", net.op("Add", net.columns(rows, 0, 2), grid), strides)
    wh = net.op("Mul", net.op("Exp", net.columns(rows, 2, 4)), strides)
    if form == "decoded":
        rows = net.op("Concat", xy, wh, net.columns(rows, 4, 5 + classes), axis=2)
    elif form == "decoded in place":
        where = np.moveaxis(np.indices((net.batch, len(grid), 2)), 0, -1)
        rows = net.op("ScatterND", net.op("ScatterND", rows, where, xy), where + [0, 0, 2], wh)  # noqa: RUF005
    net.recipe = Recipe(lambda rgb: rgb[..., ::-1] * 1.0, anchor=0, nms=0.45)
    return _with_objectness(net, rows, net.op("Concat", xy, wh, axis=2), classes)


def _queries(net, features):
    """A decoder in small: 20 queries sample the features, and attend to each other."""
    points = np.tile(net.random.uniform(-1, 1, (1, 20, 1, 2)), (net.batch, 1, 1, 1))
    x = net.reshape(net.op("GridSample", features, points), 8, 20)
    tokens = net.op("Transpose", x, perm=[2, 0, 1])  # the batch comes second, as in PyTorch
    heads = net.op("Transpose", net.op("Reshape", tokens, [20, net.batch * 2, 4]), perm=[1, 0, 2])
    shares = net.op("Softmax", net.op("MatMul", heads, net.swap(heads)))
    mixed = net.op("Transpose", net.op("MatMul", shares, heads), perm=[1, 0, 2])
    tokens = net.op("Add", tokens, net.op("Reshape", mixed, [20, net.batch, 8]))
    return net.op("Transpose", tokens, perm=[1, 0, 2])


def _set_prediction(net, boxes, scores):
    net.corners, net.scores = net.op("MatMul", boxes, CXCYWH * np.tile(net.size, 2)), scores
    return net


def rt_detr(classes, form="sizes", **options):
    net = Net(**options)
    x = _queries(net, next(net.levels())[0])
    boxes, scores = (net.op("Sigmoid", net.dense(x, 8, width)) for width in (4, classes))
    if form == "sizes":
        net.inputs.append(helper.make_tensor_value_info("sizes", TensorProto.INT64, [net.batch, 2]))
        centre, half = net.columns(boxes, 0, 2), net.op("Mul", net.columns(boxes, 2, 4), 0.5)
        corners = net.op("Concat", net.op("Sub", centre, half), net.op("Add", centre, half), axis=2)
        sizes = net.op("Cast", net.reshape(net.op("Tile", "sizes", [1, 2]), 1, 4), to=1)
        net.outputs = net.top_k(net.op("Mul", corners, sizes), scores, classes, 20)
    elif form == "top-k":
        net.outputs, net.metadata = net.top_k(boxes, scores, classes, 20), names(classes)
    else:
        net.outputs = {"output0": net.op("Concat", boxes, scores, axis=2)}
    return _set_prediction(net, boxes, scores)


def _ranked_queries(net, features, count):
    """The best cells, each added to a query that was learned for its rank."""
    cells = net.swap(net.reshape(features, 8, -1))
    _, best = net.op(
        "TopK",
        net.op("ReduceMax", net.dense(cells, 8, 3), axes=[2], keepdims=0),
        [count],
        outputs=2,
    )
    rows = net.op("Tile", net.op("Unsqueeze", best, [2]), [1, 1, 8])
    picked = net.op("GatherElements", cells, rows, axis=1)
    return net.op("Add", picked, net.random.normal(0, 0.7, (1, count, 8)))


def rf_detr(classes, ranked=0, **options):
    net = Net(**options)
    features = net.op("Tanh", net.conv("images", 3, 8, stride=16))
    x = _ranked_queries(net, features, ranked) if ranked else _queries(net, features)
    reference, change = (net.op(op, net.dense(x, 8, 4)) for op in ("Sigmoid", "Tanh"))
    size = net.columns(reference, 2, 4)
    moved = net.op(
        "Add", net.op("Mul", net.columns(change, 0, 2), size), net.columns(reference, 0, 2)
    )
    grown = net.op("Mul", net.op("Exp", net.columns(change, 2, 4)), size)
    moved_about = net.swap(net.swap(x))  # a quantiser sends its integers through such nodes
    boxes, logits = net.op("Concat", moved, grown, axis=2), net.dense(moved_about, 8, classes)
    net.outputs = {"dets": boxes, "labels": logits}
    net.recipe = Recipe(lambda rgb: (rgb / 255 - IMAGENET[0]) / IMAGENET[1])
    return _set_prediction(net, boxes, net.op("Sigmoid", logits))


def transformers_detr(classes, activation, **options):
    net = Net(**options)
    x = _queries(net, next(net.levels())[0])
    boxes = net.op("Sigmoid", net.dense(x, 8, 4))
    logits = net.dense(x, 8, classes + (activation == "Softmax"))
    net.outputs = {"logits": logits, "pred_boxes": boxes}
    net.recipe = Recipe(lambda rgb: (rgb / 255 - 0.5) / 0.25)
    return _set_prediction(net, boxes, net.columns(net.op(activation, logits), 0, classes))


def ssd(classes, library, size=(64, 48), batch=1):
    """It takes an image of any size, and resizes and normalises it. Class 0 is the background."""
    tensorflow = library == "tensorflow"
    if tensorflow:
        net = Net(size, batch, TensorProto.UINT8, (batch, "H", "W", 3))
        x = net.op("Transpose", net.op("Cast", "images", to=1), perm=[0, 3, 1, 2])
        net.recipe = Recipe(lambda rgb: rgb, nms=0.6)
    else:
        net, x = Net(size, batch, shape=(batch, 3, "H", "W")), "images"
        net.recipe = Recipe(nms=0.6)
    x = net.op("Resize", x, "", "", [batch, 3, size[1], size[0]], mode="linear")
    x = net.op("Sub", net.op("Mul", x, 2 / 255 if tensorflow else 2.0), [[[0.9]], [[1.0]], [[1.1]]])
    heads, centres, sizes = ([], []), [], []
    for features, stride, cells in net.levels(x, gain=2.0):
        for head, width in zip(heads, (4, classes + 1), strict=True):
            y = net.op("Transpose", net.conv(features, 8, width), perm=[0, 2, 3, 1])
            head.append(net.reshape(y, -1, width))
        centres += ((cells.reshape(-1, 2) + 0.5) * stride).tolist()
        sizes += [[3.0 * stride, 2.0 * stride]] * (len(centres) - len(sizes))
    if tensorflow:  # y comes first, and in fractions
        centres, sizes = (np.divide(pixels, size)[:, ::-1] for pixels in (centres, sizes))
    offsets, logits = (net.op("Concat", *head, axis=1) for head in heads)
    middle = net.op("Add", net.op("Mul", net.columns(offsets, 0, 2), np.divide(sizes, 10)), centres)
    growth = net.op("Exp", net.op("Div", net.columns(offsets, 2, 4), 5.0))
    half = net.op("Mul", growth, np.divide(sizes, 2))
    boxes = net.op("Concat", net.op("Sub", middle, half), net.op("Add", middle, half), axis=2)
    scores = net.op("Sigmoid" if tensorflow else "Softmax", logits)
    net.scores = net.op("Mul", scores, [0.0] + [1.0] * classes)
    if tensorflow:
        net.corners = net.op("MatMul", boxes, np.eye(4)[[1, 0, 3, 2]] * np.tile(size, 2))
    else:
        net.corners = boxes = net.op("Min", net.op("Max", boxes, 0.0), np.tile(size, 2) * 1.0)
    net.outputs = {"kept": net.nms(boxes, net.scores, 0.6)}
    return net
