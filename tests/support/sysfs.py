"""Fake /sys trees, laid out as the kernel's documentation describes them."""


def put(root, folder, **files):
    """Each file is replaced whole, as a running agent may be reading it."""
    (root / folder).mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (root / folder / ".new").write_text(f"{value}\n")
        (root / folder / ".new").replace(root / folder / name)


def supply(root, name, **files):
    put(root, f"class/power_supply/{name}", **files)


def zone(root, number, kind, **files):
    put(root, f"class/thermal/thermal_zone{number}", type=kind, **files)


def monitor(root, number, name, **files):
    put(root, f"class/hwmon/hwmon{number}", name=name, **files)
