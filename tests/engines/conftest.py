import shutil
import tomllib

import pytest

from tests.engines.helpers import ENGINES, EXAMPLE, install, target_or_skip


@pytest.fixture(scope="package", autouse=True)
def site(tmp_path_factory):
    """A folder on the import path that holds the example plug-in."""
    folder = tmp_path_factory.mktemp("site")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    shutil.copy(EXAMPLE / "narrowcast_custom_cpu.py", folder)
    install(folder, project["name"], project["entry-points"]["narrowcast.devices"])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(params=ENGINES, ids="-".join)
def target(request):
    """A device and one of its engines."""
    return target_or_skip(*request.param)
