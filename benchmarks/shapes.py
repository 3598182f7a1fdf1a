"""The parameter shapes of the benchmark's workloads."""

Shapes = dict[str, tuple[int, ...]]


def _affine(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def resnet50() -> Shapes:
    shapes = {"conv1.weight": (64, 3, 7, 7), **_affine("bn1", 64)}
    channels = 64
    for layer, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], start=1):
        for block in range(blocks):
            convs = [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            if block == 0:
                convs.append((4 * width, channels, 1, 1))
            for i, conv in enumerate(convs, start=1):
                shapes[f"layer{layer}.{block}.conv{i}.weight"] = conv
                shapes |= _affine(f"layer{layer}.{block}.bn{i}", conv[0])
            channels = 4 * width
    return shapes | _affine("fc", 1000, 2048)


def gpt2() -> Shapes:
    width = 768
    shapes: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for block in range(12):
        shapes |= _affine(f"h.{block}.ln_1", width)
        shapes |= _affine(f"h.{block}.attn.c_attn", 3 * width, width)
        shapes |= _affine(f"h.{block}.attn.c_proj", width, width)
        shapes |= _affine(f"h.{block}.ln_2", width)
        shapes |= _affine(f"h.{block}.mlp.c_fc", 4 * width, width)
        shapes |= _affine(f"h.{block}.mlp.c_proj", width, 4 * width)
    return shapes | _affine("ln_f", width)


def small_tensors(layers: int = 500) -> Shapes:
    shapes: Shapes = {}
    for i in range(layers):
        shapes |= {f"{i}.weight": (8, 128), f"{i}.bias": (128,)}
    return shapes


def mlp() -> Shapes:
    return _affine("0", 128, 64) | _affine("1", 128, 128) | _affine("2", 10, 128)


WORKLOADS = {"mlp6": mlp, "small1000": small_tensors, "resnet50": resnet50, "gpt2": gpt2}
