//! Finds out how much of the machine this process may use.

use std::path::Path;

use abreast_config::Resources;

/// Version 1 of cgroups shows a number near `i64::MAX` where there is no limit.
const NO_LIMIT_FROM: usize = 1 << 60;

pub(super) fn of_this_process() -> Resources {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    within(Path::new("/sys/fs/cgroup"), &cgroups)
}

/// `cgroups` is the text of `/proc/self/cgroup`, and `root` is where cgroups are mounted.
fn within(root: &Path, cgroups: &str) -> Resources {
    // The lowest value in the process's cgroup and those above it. In version 2, the controller's name is empty.
    let limit = |controller: &str, file: &str| {
        let lines = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let (_, path) =
            lines.into_iter().find(|(controllers, _)| controllers.split(',').any(|name| name == controller))?;
        let read = |path: &Path| {
            std::fs::read_to_string(root.join(controller).join(path).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(path).ancestors().filter_map(read).min().filter(|&limit: &usize| limit < NO_LIMIT_FROM)
    };
    Resources {
        // This follows the cgroup's CPU quota.
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        memory_bytes: limit("", "memory.max").or_else(|| limit("memory", "memory.limit_in_bytes")),
        processes: limit("", "pids.max").or_else(|| limit("pids", "pids.max")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(cgroups: &str, files: &[(&str, &str)]) -> (Option<usize>, Option<usize>) {
        let root = tempfile::tempdir().unwrap();
        for (path, value) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{value}\n")).unwrap();
        }
        let Resources { memory_bytes, processes, .. } = within(root.path(), cgroups);
        (memory_bytes, processes)
    }

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let nested =
            [("pod/memory.max", "500"), ("pod/a/memory.max", "max"), ("pod/a/pids.max", "7"), ("pod/pids.max", "9")];
        assert_eq!(limits("0::/pod/a\n", &nested), (Some(500), Some(7)));
        assert_eq!(limits("0::/\n", &[("memory.max", "300"), ("pids.max", "max")]), (Some(300), None));
        let first_version = [("memory/memory.limit_in_bytes", "9223372036854771712"), ("pids/pids.max", "40")];
        assert_eq!(limits("4:memory:/docker/x\n3:pids:/docker/x\n0::/\n", &first_version), (None, Some(40)));
    }
}
