"""The final policy as an ONNX model.

Its arithmetic is traced from the code that `recommend` runs. Only the steps on text, which torch
cannot hold, are written here: from categories to their positions, and from an arm to its name.
"""

import itertools
import json
import logging
import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor

from ax_rho.analysis.export.spelling import WHITE_SPACE, any_of, pattern_of
from ax_rho.data.arms import Arms
from ax_rho.data.people import PeopleReader
from ax_rho.data.tables.features import Feature
from ax_rho.data.tables.frames import numbers
from ax_rho.decision.rule import FinalPolicy
from ax_rho.errors import InputError

OUTPUT = "arm_name"
# The first with regular expressions, and the file format of its time, which onnxruntime 1.17 reads.
_OPSET, _IR_VERSION = 20, 9
_OWN = "ax_rho/"  # Starts every name in the graph that is not a user's.
_UNIQUE = "texts", "first rows", "positions"  # what that operator gives
_CHECKED_ROWS = 500


class _Chooser(torch.nn.Module):
    """Each person's arm, or the number of arms if they may get none."""

    def __init__(self, reader: PeopleReader, policy: FinalPolicy) -> None:
        super().__init__()
        self.reader, self.policy, self.encoder = reader, policy, reader.encoding.encoder
        self.texts = [feature.name for feature in self.encoder.categories]
        named = [*(feature.name for feature in self.encoder.numbers), *reader.rule_columns]
        self.numbers = [name for name in dict.fromkeys(named) if name not in self.texts]
        # An eligibility or cost column may also be a category. The last entry is for a new label.
        self.by_label = {
            feature.name: torch.tensor(numbers(pd.Series([*feature.labels, ""]), strict=False))
            for feature in self.encoder.categories
            if feature.name in reader.rule_columns
        }

    def forward(self, values: Tensor, codes: Tensor) -> Tensor:
        """A row for each of `numbers` or `texts`, then one of zeros, so that neither is empty."""
        columns = {name: values[row] for row, name in enumerate(self.numbers)}
        columns |= {name: by[codes[self.texts.index(name)]] for name, by in self.by_label.items()}
        design = self.encoder(values[: len(self.encoder.numbers)], codes)
        # Else older onnxruntimes fuse its transposition into a product that they lack in float64.
        design = design.clamp(-1e300, 1e300)
        # A missing cost closes the arms that it prices, and no others.
        known = {name: column.where(~column.isnan(), 0.0) for name, column in columns.items()}
        scores = self.policy.scores(self.reader.people_of(design, known))
        for name, factor in itertools.chain(*self.reader.unit_values.values()):
            scores = scores.where(~(columns[name].isnan()[:, None] & (factor != 0)), -torch.inf)
        scores = torch.where(scores.isnan(), -torch.inf, scores)
        return torch.where(scores.amax(-1) > -torch.inf, scores.argmax(-1), len(self.reader.live))


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{_OWN}step {len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: Any = "int64") -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def stacked(self, rows: list[str], output: str) -> None:
        first = self.constant([0])
        self.add("Concat", *(self.add("Unsqueeze", r, first) for r in rows), axis=0, output=output)

    def codes(self, feature: Feature) -> str:
        """Each text's position among the labels, or -1. Only different texts are matched."""
        texts, _, position = outputs = [f"{_OWN}{part} of {feature.name}" for part in _UNIQUE]
        self.nodes.append(helper.make_node("Unique", [feature.name], outputs, sorted=0))
        code = self.add("Expand", self.constant(-1), self.add("Shape", texts))
        space = f"{any_of(WHITE_SPACE)}*"
        # One pattern for many labels would be too large for RE2.
        for place, label in enumerate(feature.labels):
            found = self.add("RegexFullMatch", texts, pattern=space + pattern_of(label) + space)
            code = self.add("Where", found, self.constant(place), code)
        return self.add("Gather", code, position)


def _traced(chooser: _Chooser, example: tuple[Tensor, Tensor]) -> Any:
    any_size = {1: torch.export.Dim.DYNAMIC}
    # The exporter warns of much that does not matter. `_require_same_arms` finds any that does.
    logger = logging.getLogger("torch.onnx")
    with warnings.catch_warnings(action="ignore"), ExitStack() as afterwards:
        afterwards.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            chooser.eval(),
            example,
            input_names=["values", "codes"],
            output_names=["arm"],
            dynamic_shapes=(any_size, any_size),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto.graph
    for part in (*graph.node, *graph.initializer):
        part.ClearField("metadata_props")  # They hold the paths of source files.
    return compose.add_prefix_graph(graph, _OWN)


def _inputs(chooser: _Chooser) -> list[Any]:
    dates = {feature.name for feature in chooser.encoder.numbers if feature.is_date}
    described = [
        (name, TensorProto.DOUBLE, f"{'Days since 1970' if name in dates else 'A number'}, or NaN")
        for name in chooser.numbers
    ]
    described += [(name, TensorProto.STRING, "Text; empty if missing") for name in chooser.texts]
    return [helper.make_tensor_value_info(name, kind, ["n"], doc) for name, kind, doc in described]


def _model(chooser: _Chooser, traced: Any, arms: Arms) -> Any:
    graph, inputs = _Graph(), _inputs(chooser)
    size = graph.add("Shape", inputs[0].name) if inputs else graph.constant([1])
    for kind, rows, name in (
        ("float64", chooser.numbers, "values"),
        (
            "int64",
            [graph.codes(feature) for feature in chooser.encoder.categories],
            "codes",
        ),
    ):
        graph.stacked([*rows, graph.add("Expand", graph.constant(0, kind), size)], _OWN + name)
    graph.nodes += traced.node
    graph.add("Gather", graph.constant([*arms.names, ""], object), f"{_OWN}arm", output=OUTPUT)
    output = helper.make_tensor_value_info(OUTPUT, TensorProto.STRING, ["n"])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, [output], traced.initializer),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="ax-rho",
    )
    parameters = dict(zip(arms.names, arms.parameters, strict=True))
    helper.set_model_props(model, {"arms": json.dumps(parameters)})
    return model


def _require_same_arms(data: bytes, chooser: _Chooser, arms: Arms) -> None:
    """Serve the model to made-up people, as tracing can silently fix a value or a size."""
    rng, n_rows = np.random.default_rng(0), _CHECKED_ROWS if _inputs(chooser) else 1
    values, codes = _made_up(chooser, n_rows, rng)
    feed = dict(zip(chooser.numbers, values.numpy(), strict=False))
    for feature, row in zip(chooser.encoder.categories, codes.numpy(), strict=False):
        feed[feature.name] = np.array([*feature.labels, "\uffff"], object)[row]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (served,) = onnxruntime.InferenceSession(data, options).run(None, feed)
    expected = np.array([*arms.names, ""], object)[chooser(values, codes).numpy()]
    if (share := (served != expected).mean()) > 0.01:
        raise ValueError(f"the traced model chose other arms for {share:.0%} of people")


def _made_up(chooser: _Chooser, n_rows: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    values = rng.integers(0, 2, (len(chooser.numbers) + 1, n_rows)).astype(float)
    for row, feature in zip(values, chooser.encoder.numbers, strict=False):
        if feature.name not in chooser.reader.rule_columns:
            row[:] = [feature.value_at(z) for z in rng.normal(size=n_rows)]
    sizes = [*(len(feature.labels) for feature in chooser.encoder.categories), 0]
    codes = rng.integers(-1, np.array(sizes)[:, None], (len(sizes), n_rows))
    return torch.from_numpy(values), torch.from_numpy(codes)


def policy_as_onnx(reader: PeopleReader, policy: FinalPolicy, arms: Arms) -> bytes:
    """The model's file."""
    chooser = _Chooser(reader, policy)
    for name in (*chooser.numbers, *chooser.texts):
        if name == OUTPUT or name.startswith(_OWN):
            raise InputError(f"The model needs the name {name!r} itself; rename that column.")
    try:
        traced = _traced(chooser, _made_up(chooser, 3, np.random.default_rng(1)))
        data = _model(chooser, traced, arms).SerializeToString()
        _require_same_arms(data, chooser, arms)
    except Exception as error:  # A user's own model can raise anything when traced.
        raise InputError(
            "This model cannot be exported: its belief's `predict` must be plain torch operations "
            f"that ONNX has, with no branch on the data. The cause: {str(error)[:300]}"
        ) from error
    return data
