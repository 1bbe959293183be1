"""Small wheels, and the settings with which an installer sees nothing else."""

import os
import zipfile


def wheel(folder, name, version, files=None, requires=()):
    """By default it holds one module, which has the wheel's name and knows its VERSION."""
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {need}" for need in requires]
    contents = dict(files or {f"{name}.py": f"VERSION = {version!r}\n"})
    contents[f"{stem}.dist-info/METADATA"] = "\n".join(fields) + "\n"
    contents[f"{stem}.dist-info/WHEEL"] = (
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{file},,\n" for file in [*contents, record])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in contents.items():
            archive.writestr(file, text)
    return path


def unpack(site, *wheels):
    for path in wheels:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(site)


def offline(variables, wheels):
    """Return the variables, with pip and uv set to use only this folder of wheels."""
    kept = {
        name: value for name, value in variables.items() if not name.startswith(("PIP_", "UV_"))
    }
    return kept | {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_FIND_LINKS": str(wheels),
        "UV_NO_CONFIG": "1",
        "UV_OFFLINE": "1",
        "UV_NO_CACHE": "1",
        "UV_FIND_LINKS": str(wheels),
    }
