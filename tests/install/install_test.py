"""install_test.py VERSION: builds and runs a trainer outside the checkout, by each way of depending on halfamp."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
VERSION = sys.argv.pop(1)
NEEDS_CMAKE = unittest.skipUnless(shutil.which("cmake"), "cmake is not installed")


def run(*command: str | Path, **environment: str) -> str:
    """Runs with no flags from the caller and no library for pkg-config to find, doctest included."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("FLAGS")}
    inherited = {name: value for name, value in inherited.items() if not name.startswith("GIT_")}
    environment = inherited | {"PKG_CONFIG_LIBDIR": os.devnull, "PKG_CONFIG_PATH": ""} | environment
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{shlex.join(map(str, command))}\n{done.stdout}")
    return done.stdout


def flags_of(build: Path) -> list[str]:
    """The options, other than include folders, of the one file that a build may compile."""
    (entry,) = json.loads((build / "compile_commands.json").read_text())
    words = shlex.split(entry["command"])
    return [word for word in words if word.startswith("-") and not word.startswith(("-I", "-isystem"))]


class Installation(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.work = Path(tempfile.mkdtemp(prefix="halfamp install "))
        cls.addClassCleanup(shutil.rmtree, cls.work)
        cls.source = cls.work / "source"
        cls.source.mkdir()
        for entry in HERE.parents[1].iterdir():
            if entry.name in ("include", "packaging", "tests", "examples", "bench"):
                shutil.copytree(entry, cls.source / entry.name)
            elif entry.is_file() and not entry.name.startswith("."):
                shutil.copy(entry, cls.source)
        git = ["git", "-C", cls.source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(*git, "init", "--initial-branch=main")
        run(*git, "add", ".")
        run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=The working tree")
        cls.url = f"file://{cls.source}"

        cls.build, cls.prefix = cls.work / "build", cls.work / "prefix"
        cls.setup_log = run("meson", "setup", cls.build, cls.source, "-Dtests=false", f"--prefix={cls.prefix}")
        run("meson", "install", "-C", cls.build)

    def setUp(self) -> None:
        self.project = shutil.copytree(HERE / "consumer", self.work / self.id())
        self.out = self.project / "build"

    def assert_trains(self) -> None:
        # The first gradient is 6 times the scale, which a float16 holds from a scale of 8192 down.
        self.assertEqual(run(self.out / "trainer"), f"halfamp {VERSION}: weight 3.00, scale 8192\n")

    def build_with_meson(self, **environment: str) -> None:
        self.assertNotRegex(run("meson", "setup", self.out, self.project, **environment), "(?i)doctest|nvcc")
        run("meson", "compile", "-C", self.out)
        self.assert_trains()
        self.assertEqual(json.loads(run("meson", "introspect", "--tests", self.out)), [])

        flags = flags_of(self.out)
        shutil.rmtree(self.out)
        recipe = self.project / "meson.build"
        recipe.write_text(recipe.read_text().replace("dependency('halfamp', version: '>=0.1')", "[]"))
        run("meson", "setup", self.out, self.project)
        self.assertEqual(flags, flags_of(self.out))

    def write_wrap(self, text: str) -> None:
        (self.project / "subprojects").mkdir(exist_ok=True)
        (self.project / "subprojects/halfamp.wrap").write_text(text)

    def configure_with_cmake(self, *options: str) -> None:
        run("cmake", "-S", self.project, "-B", self.out, "-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options)

    def build_with_cmake(self, *options: str) -> None:
        self.configure_with_cmake(*options)
        run("cmake", "--build", self.out)
        self.assert_trains()
        self.assertEqual(flags_of(self.out), ["-std=gnu++20", "-o", "-c"])

    def test_pkg_config(self) -> None:
        self.assertNotRegex(self.setup_log, "(?i)doctest|nvcc")
        path = str(self.prefix / "share/pkgconfig")
        self.assertEqual(run("pkg-config", "--modversion", "halfamp", PKG_CONFIG_PATH=path).strip(), VERSION)
        self.build_with_meson(PKG_CONFIG_PATH=path)

    @NEEDS_CMAKE
    def test_find_package_in_a_moved_installation(self) -> None:
        moved = shutil.copytree(self.prefix, self.work / "moved")
        self.build_with_cmake(f"-DCMAKE_PREFIX_PATH={moved}", f"-DHALFAMP_WANTED={VERSION};EXACT")
        self.assertIn(str(moved), (self.out / "compile_commands.json").read_text())
        self.configure_with_cmake("-DHALFAMP_WANTED=0.1")
        self.configure_with_cmake("-DHALFAMP_WANTED=0.0.1...999")
        for unmet in ("999", f"0.0.1...<{VERSION}", "0.0.1...0.0.2"):
            with self.assertRaisesRegex(RuntimeError, "requested\\s+version"):
                self.configure_with_cmake(f"-DHALFAMP_WANTED={unmet}")

    @NEEDS_CMAKE
    def test_fetch_content(self) -> None:
        self.build_with_cmake(f"-DHALFAMP_URL={self.url}")

    def test_subproject_from_git(self) -> None:
        self.write_wrap(f"[wrap-git]\nurl = {self.url}\nrevision = main\n")
        self.build_with_meson()

    def test_subproject_from_the_archive(self) -> None:
        run("meson", "dist", "-C", self.build, "--no-tests", "--formats=gztar")
        archive = self.build / f"meson-dist/halfamp-{VERSION}.tar.gz"
        digest = hashlib.sha256(archive.read_bytes()).hexdigest()
        self.write_wrap(
            f"[wrap-file]\ndirectory = halfamp-{VERSION}\nsource_filename = {archive.name}\nsource_hash = {digest}\n"
        )
        (self.project / "subprojects/packagefiles").mkdir()
        shutil.copy(archive, self.project / "subprojects/packagefiles")
        self.build_with_meson()

    def test_include_folder(self) -> None:
        self.out.mkdir()
        run("c++", "-std=c++20", f"-I{self.source}/include", self.project / "trainer.cpp", "-o", self.out / "trainer")
        self.assert_trains()


if __name__ == "__main__":
    unittest.main(verbosity=2)
