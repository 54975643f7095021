"""Splitting an exported set model, so that a large set needs memory for only one vector per member."""


def split_set_model(content: bytes) -> tuple[bytes, bytes]:
    """Returns two serialized models: the backbone, from `images` to `vectors`, and the pooling head."""
    import onnx.utils  # Slow to import, and place models do not need it.

    model = onnx.load_from_string(content)
    head = onnx.utils.Extractor(model).extract_model(["vectors", "weights"], ["descriptor", "contribution"])
    # `Extractor` misses the values that Loop bodies capture, so the backbone is made by dropping the head.
    head_values, backbone_nodes = {"vectors", "weights"}, []
    for node in model.graph.node:
        if head_values.isdisjoint(node.input):
            backbone_nodes.append(node)
        else:
            head_values.update(node.output)
    graph = onnx.helper.make_graph(
        backbone_nodes, "members", model.graph.input[:1], head.graph.input[:1], model.graph.initializer
    )
    backbone = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    return backbone.SerializeToString(), head.SerializeToString()
