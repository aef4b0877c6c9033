"""What the host collectors leave out by default."""

MOUNT_POINTS = r"^/(dev|proc|sys)($|/)"
FS_TYPES = r"^(proc|sysfs|overlay)$"
DISKS = r"^(loop|ram)\d+$"
INTERFACES = r"^(lo|veth.*)$"
