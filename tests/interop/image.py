"""An image for containerd with no program of its own but the one that keeps a pod alive."""

import hashlib
import json
import platform
import subprocess
import tarfile

NAME = "localhost/vllm-with-ucm:test"
PAUSE = "#include <unistd.h>\nint main(void) { for (;;) pause(); }"


def build(folder, variables):
    """Build the image with these environment variables, as an archive like `docker save`'s."""
    root = folder / "root"
    root.mkdir(parents=True)
    subprocess.run(
        ["cc", "-static", "-xc", "-", "-o", root / "pause"], input=PAUSE.encode(), check=True
    )
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    with tarfile.open(folder / "layer", "w") as layer:
        layer.add(root, ".")
    digest = hashlib.sha256((folder / "layer").read_bytes()).hexdigest()
    config = {
        "os": "linux",
        "architecture": "arm64" if platform.machine() == "aarch64" else "amd64",
    }
    config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
    config["config"] = {"Cmd": ["/pause"], "Env": [f"{k}={v}" for k, v in variables.items()]}
    (folder / "config").write_text(json.dumps(config))
    manifest = {"Config": "config", "RepoTags": [NAME], "Layers": ["layer"]}
    (folder / "manifest.json").write_text(json.dumps([manifest]))
    with tarfile.open(folder / "image.tar", "w") as archive:
        for name in ("layer", "config", "manifest.json"):
            archive.add(folder / name, name)
    return folder / "image.tar"
