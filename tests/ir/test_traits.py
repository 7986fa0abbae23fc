import onnx

from zooquant.ir import traits
from zooquant.ir.operators import OPERATORS


def test_traits_name_only_existing_operators():
    known = {schema.name for schema in onnx.defs.get_all_schemas()} | set(OPERATORS)
    unknown = {name: members - known for name, members in vars(traits).items() if isinstance(members, frozenset)}
    assert {name for name, members in unknown.items() if members} == {"DATA_DEPENDENT_SHAPE"}  # of com.microsoft
