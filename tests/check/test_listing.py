"""`check --recursive` reaches every module, or says that it did not."""

import zipfile

import pytest

from support import CU_INIT, SIMULATED

FINDER = """
    import sys
    from importlib.machinery import ModuleSpec
    {table} = {folders!r}
    class Finder:
        def find_spec(name, path=None, target=None):
            if name in {table}:
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = {table}[name]
                return spec
    sys.meta_path.append(Finder)
"""


def culprits(result):
    assert result.report["complete"], result.notes
    return sorted(finding["culprit"]["module"] for finding in result.findings)


def map_namespace(project, table):
    project.write("checkout/tools/bad.py", CU_INIT)
    folders = {"acme": [], "acme.tools": [str(project.folder / "checkout/tools")]}
    project.write("site/sitecustomize.py", FINDER.format(table=table, folders=folders))
    project.variables["PYTHONPATH"] = str(project.folder / "site")


def test_a_namespace_subpackage_that_a_finder_maps(project):
    map_namespace(project, "UNKNOWN")
    assert culprits(project.check("-r", "acme.tools", *SIMULATED)) == ["acme.tools.bad"]
    result = project.check("-r", "acme", *SIMULATED)
    assert result.status == 2
    assert "The modules in acme could not be listed" in result.notes


def test_the_table_of_an_editable_install_is_read(project):
    map_namespace(project, "NAMESPACES")
    assert culprits(project.check("-r", "acme", *SIMULATED)) == ["acme.tools.bad"]


def test_a_package_in_a_zip(project):
    with zipfile.ZipFile(project.folder / "app.zip", "w") as archive:
        for name in ("pkg/__init__.py", "pkg/sub/__init__.py", "pkg/bare/"):
            archive.writestr(name, "")
        for name in ("pkg/a.py", "pkg/sub/b.py", "pkg/bare/c.py"):
            archive.writestr(name, CU_INIT)
    result = project.check("-r", "pkg", *SIMULATED, env={"PYTHONPATH": "app.zip"})
    assert culprits(result) == ["pkg.a", "pkg.bare.c", "pkg.sub.b"]


def test_names_that_only_import_module_takes(project):
    project.write("pkg/__init__.py")
    for name in ("0001_initial", "2d/shapes", "my-plugin", ".hidden/no", "v1.2/no"):
        project.write(f"pkg/{name}.py", CU_INIT)
    expected = ["pkg.0001_initial", "pkg.2d.shapes", "pkg.my-plugin"]
    assert culprits(project.check("-r", "pkg", *SIMULATED)) == expected
    assert culprits(project.check("pkg.0001_initial", *SIMULATED)) == expected[:1]


def test_a_package_that_extends_its_own_path(project):
    project.write("pkg/__init__.py", "import os; __path__.append(os.path.abspath('plugins'))")
    project.write("plugins/more/__init__.py", "import os; __path__[:] = [os.path.abspath('far')]")
    project.write("plugins/a.py", CU_INIT)
    project.write("far/b.py", CU_INIT)
    assert culprits(project.check("-r", "pkg", *SIMULATED)) == ["pkg.a", "pkg.more.b"]


def test_an_importer_that_cannot_list_its_modules_is_a_gap(project):
    project.write("pkg/__init__.py", "__path__.append('vault:')")
    project.write(
        "site/sitecustomize.py",
        """
        import sys
        class Vault:
            def __init__(self, path):
                if path != "vault:": raise ImportError
            def find_spec(self, name, target=None): pass
        sys.path_hooks.append(Vault)
        """,
    )
    assert project.check("-r", "pkg").status == 0
    result = project.check("-r", "pkg", env={"PYTHONPATH": "site"})
    assert (result.status, "the importer of vault:" in result.notes) == (2, True)


def test_a_link_that_leads_back_up_is_followed_once(project):
    project.write("pkg/__init__.py")
    project.write("pkg/a.py")
    (project.folder / "pkg/again").symlink_to(".")
    assert project.check("-r", "pkg").report["conditions"]["imports"] == 3


@pytest.mark.parametrize("name", ["src/pkg/", "./src/pkg", "pkg/", "src/pkg/sub/"])
def test_a_folder_stands_for_its_package(project, name):
    project.write("src/pkg/__init__.py")
    project.write("src/pkg/sub/a.py", CU_INIT)
    result = project.check("-r", name, *SIMULATED, env={"PYTHONPATH": "src"})
    assert culprits(result) == ["pkg.sub.a"]


def test_a_folder_that_python_does_not_find_is_refused(project):
    project.write("elsewhere/json/__init__.py")
    project.write("here/empty")
    result = project.guard("check", "-r", "../elsewhere/json/", cwd="here")
    assert (result.status, "Python finds no package in" in result.err) == (2, True)
