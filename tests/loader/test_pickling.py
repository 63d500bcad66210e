import copy
import pickle
import types

import pytest

import jitops

NAMES = ["answer", "build", "_hidden", "__class__"]
SOURCE = "#include <jitops/op.h>\ntemplate <int I> int plus() { return N + I; }\n" + "".join(
    f"JITOPS_EXPORT_AS({name}, plus<{index}>);\n" for index, name in enumerate(NAMES)
)


def test_an_export_of_any_name_is_copied_and_pickled_with_its_variant(project):
    module = jitops.load_inline("named", SOURCE, language="cpp", variants={"N": [10, 20]}).variant(N=20)
    exports = [module[name] for name in NAMES]
    for again in (lambda export: pickle.loads(pickle.dumps(export)), copy.copy, copy.deepcopy, lambda x: x):
        assert [again(export)() for export in exports] == [20, 21, 22, 23]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert isinstance(pickle.loads(pickle.dumps(module.answer, protocol)), types.BuiltinFunctionType)
    code = f"import pickle; print(*(export() for export in pickle.loads({pickle.dumps(exports)!r})))"
    assert project.run(code).stdout == "20 21 22 23\n"


@pytest.mark.parametrize("family", jitops.ops.FAMILIES)
def test_ops_are_pickled_by_name(family):
    for name in jitops.ops.FAMILIES[family]:
        op = getattr(jitops, name)
        assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
