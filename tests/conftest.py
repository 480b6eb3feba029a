import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def smol_folder():
    from engine.models.files import fetch_description, fetch_weights
    from tests.support.models import SMOL

    fetch_weights(SMOL)
    return fetch_description(SMOL)


@pytest.fixture(scope="session")
def smol_oracle(smol_folder):
    from tests.support.models import Oracle

    return Oracle(smol_folder)


@pytest.fixture(scope="session")
def smol_tokenizer(smol_folder):
    from twinpool.text.tokenizer import Tokenizer

    return Tokenizer(smol_folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_oracle(tiny_folder):
    from tests.support.models import Oracle

    return Oracle(tiny_folder)


@pytest.fixture
def tiny_runner(tiny_folder):
    from tests.support.models import load_runner

    return load_runner(tiny_folder)
