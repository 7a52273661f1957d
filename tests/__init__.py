import pytest

pytest.register_assert_rewrite("tests.support")  # Before conftest.py imports any of it.
