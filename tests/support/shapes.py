"""Parameter shapes of real models, so that no test has to download one."""


def _roberta_base():
    width, hidden = 768, 3072
    norm = [(width,), (width,)]
    square = [(width, width), (width,)]
    embeddings = [(50265, width), (514, width), (1, width), *norm]
    layer = [*square * 4, *norm, (hidden, width), (hidden,), (width, hidden), (width,), *norm]
    return (*embeddings, *layer * 12, *square)


ROBERTA_BASE = _roberta_base()  # with the pooler: 199 tensors, 124,645,632 parameters
