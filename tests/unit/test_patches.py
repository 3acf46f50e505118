"""The patches that need no cluster. docs/development.md says where the others are tested."""

import ast
import inspect
import io
import pickle
import re
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf
from packaging.requirements import Requirement
from pages import ROOT

from orcalike.model.inspection import nodes_of
from orcalike.patches import tensorflow
from orcalike.patches.cloudpickle import Pickler, loading_classes_into
from orcalike.patches.keras import layers
from orcalike.patches.tools import overriding, replacing

PATCHES = ROOT / "orcalike" / "patches"
MODULES = [x for x in PATCHES.glob("*.py") if x.stem not in ("__init__", "tools")]


@pytest.mark.parametrize("path", [*MODULES, PATCHES / "keras" / "__init__.py"], ids=str)
def test_each_module_names_its_versions_and_holds_for_the_pinned_ones(path):
    """After an upgrade, check the module against the new source, and then widen its range."""
    pins = dict(re.findall(r"(.+)==(.+)", (ROOT / "constraints.txt").read_text()))
    stated = ast.get_docstring(ast.parse(path.read_text())).partition("Holds for ")[2]
    for requirement in map(Requirement, stated.strip().removesuffix(".").split(" and ")):
        assert pins[requirement.name.replace("_", "-")] in requirement.specifier


def test_no_private_name_hides_in_a_text_outside_the_patches():
    """Ruff finds the attributes and the imports."""
    by_name = ("getattr", "hasattr", "setattr", "overriding", "replacing", "import_module")
    for path in (x for x in PATCHES.parent.rglob("*.py") if PATCHES not in x.parents):
        for call in (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Call)):
            if ast.unparse(call.func).rpartition(".")[2] in by_name:
                texts = [x.value for x in call.args[:2] if isinstance(x, ast.Constant)]
                private = [x for x in texts if re.search(r"(^|\.)(_[a-z]|src\b)", str(x))]
                assert set(private) <= {"_fields"}, path  # which is public in a named tuple


def test_a_replacement_is_undone_also_where_the_name_was_inherited_and_needs_the_name():
    class Base:
        def answer(self):
            return 1

    class Derived(Base):
        pass

    for owner in (Base, Derived):
        with pytest.raises(KeyError), replacing(owner, "answer", lambda self: 2):
            raise KeyError(Derived().answer())
        assert (Derived().answer(), "answer" in vars(Derived)) == (1, False)
    with pytest.raises(AttributeError), replacing(Base, "gone", None):
        pass
    with overriding(target := SimpleNamespace(a=1), "a", 2), overriding(target, "b", 3):
        assert vars(target) == {"a": 2, "b": 3}
    assert vars(target) == {"a": 1}


def test_a_function_that_goes_by_value_keeps_its_source_and_a_class_stays_the_users():
    class Own:
        def method(self):
            return "by value"

    Pickler(output := io.BytesIO()).dump(Own)
    method = Own.method
    with loading_classes_into({}):
        copy = pickle.loads(output.getvalue())
    assert copy is not Own
    assert Own.method is method
    assert inspect.getsource(copy.method) == inspect.getsource(method)


def test_tensorflow_says_which_calls_it_leaves_as_functions():
    def is_left(**options):
        inner = tf.function(lambda x: x + 1, **options)
        outer = tf.function(lambda x: inner(x)).get_concrete_function(tf.constant(1))
        (call,) = (node for node in nodes_of(outer) if node.op.endswith("PartitionedCall"))
        return tensorflow.is_never_inlined(call)

    assert (is_left(), is_left(jit_compile=True)) == (False, True)


def test_a_converted_function_branches_on_a_tensor_inside_a_plain_trace():
    def absolute(x):
        if x < 0:
            x = -x
        return x

    traced = tf.function(lambda x: tensorflow.converted(absolute)(x), autograph=False)
    assert int(traced(tf.constant(-2))) == 2


def test_a_layer_that_is_noted_keeps_the_config_that_keras_reads_from_its_signature():
    made = []
    with layers.after_each_creation(keras.layers.Dense, made.append):
        layer = keras.layers.Dense(3)
    keras.layers.Dense(4)
    assert made == [layer]
    assert type(layer).from_config(layer.get_config()).units == 3
