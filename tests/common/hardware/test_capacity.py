import pytest

from common.hardware.capacity import host_room, parse_size
from common.io.errors import Refusal

MIB = 2**20


@pytest.mark.parametrize(
    ("text", "size"), [("4GiB", 4 * 2**30), ("4G", 4 * 2**30), ("1.5 gb", 1.5e9), ("300MiB", 300 * MIB), ("2048", 2048)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["4", "lots", "-1GiB", "0GiB", "4 GiBs", "1e999"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(Refusal, match="such as 4GiB"):
        parse_size(text)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/task\n",
            "sys/fs/cgroup/job/task/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": 100 * MIB,
            "sys/fs/cgroup/job/memory.current": 70 * MIB,
            "sys/fs/cgroup/job/memory.stat": f"anon 5\nactive_file {4 * MIB}\ninactive_file {6 * MIB}\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 60 * MIB,
        },
    ],
    ids=["version 2, set on the job", "version 1, in a container"],
)
def test_the_cgroups_limit_counts_and_its_cache_is_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert host_room(tmp_path) == (40 * MIB, "the cgroup's limit")


def test_without_a_cgroup_the_hosts_free_memory_counts(tmp_path):
    assert host_room(tmp_path).source == "the host's free memory"
