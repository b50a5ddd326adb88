//! Where a voter keeps its Raft log: in its data directory, or in `metadata.log.dir`.
//!
//! A voter that started with no log would join as a new member, and a sole voter would have no quorum. So the data
//! directory notes where the log is, and the log is moved when the setting changes. There are never two logs that
//! could both be used.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use abreast_storage::directory::DataDirectory;
use abreast_storage::sealed;
use anyhow::{Context, bail, ensure};

use super::{log, machine};
use crate::metadata::FeatureLevel;

/// In the data directory's `quorum`. It holds the path of the other directory that has the log, if there is one.
const LOCATION_FILE: &str = "location";

/// Opens the directory that is to hold the Raft log, and moves the log there if it is elsewhere.
pub fn open_directory(data: &Arc<DataDirectory>, wanted: Option<&Path>) -> anyhow::Result<Arc<DataDirectory>> {
    let open = |path: &Path| {
        let identity = data.identity();
        DataDirectory::open(path, identity.cluster, identity.node).map(Arc::new)
    };
    let wanted = wanted.filter(|&path| !is_same_directory(path, data.path()));
    if wanted.is_some() && has_log(data) && data.format() < FeatureLevel(2).format() {
        tracing::warn!(
            "metadata.log.dir needs feature level 2, so the Raft log stays in the data directory; restart this node \
             after `abreast cluster upgrade`"
        );
        return Ok(data.clone());
    }
    let target = wanted.map_or(Ok(data.clone()), open).context("cannot use metadata.log.dir")?;
    let location_file = data.quorum().join(LOCATION_FILE);
    let location = sealed::load::<PathBuf>(&location_file)?;
    match location.as_deref() {
        Some(previous) if is_same_directory(previous, target.path()) => return Ok(target),
        None if wanted.is_none() => return Ok(target),
        None => move_log(data, &target)?,
        Some(previous) if previous.join("quorum").join(log::FILE).exists() => move_log(&*open(previous)?, &target)?,
        Some(_) if has_log(&target) => {}
        Some(previous) => bail!(
            "this voter's Raft log was in {previous:?}, and is neither there nor in {:?}; check metadata.log.dir and \
             the mount. If the log is lost, remove {location_file:?}, and this voter will refill from the others",
            target.path()
        ),
    }
    if wanted.is_some() {
        let path = std::path::absolute(target.path())?;
        data.reserve().retry_if_disk_full(|| sealed::save(&location_file, abreast_storage::FIRST_FORMAT, &path))?;
    } else {
        remove(&location_file)?;
    }
    Ok(target)
}

fn is_same_directory(left: &Path, right: &Path) -> bool {
    left.canonicalize().is_ok_and(|left| right.canonicalize().is_ok_and(|right| left == right))
}

fn has_log(directory: &DataDirectory) -> bool {
    directory.quorum().join(log::FILE).exists()
}

/// The log is copied after the snapshot, and removed before it. So after a crash at any point, a directory that has the
/// log has the snapshot too, and the next start finishes the move.
fn move_log(from: &DataDirectory, to: &DataDirectory) -> anyhow::Result<()> {
    let read = |directory: &DataDirectory, name| {
        let path = directory.quorum().join(name);
        path.exists().then(|| std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))).transpose()
    };
    let Some(log) = read(from, log::FILE)? else { return remove(&from.quorum().join(machine::FILE)) };
    ensure!(
        read(to, log::FILE)?.is_none_or(|existing| existing == log),
        "{:?} and {:?} hold different Raft logs; remove the one that this voter has not used last",
        from.quorum(),
        to.quorum()
    );
    match read(from, machine::FILE)? {
        Some(snapshot) => sealed::replace(&to.quorum().join(machine::FILE), &snapshot)?,
        None => remove(&to.quorum().join(machine::FILE))?,
    }
    sealed::replace(&to.quorum().join(log::FILE), &log)?;
    remove(&from.quorum().join(log::FILE))?;
    remove(&from.quorum().join(machine::FILE))?;
    tracing::info!("moved the Raft log from {:?} to {:?}", from.quorum(), to.quorum());
    Ok(())
}

/// Durably removes the file, if it exists.
fn remove(path: &Path) -> anyhow::Result<()> {
    if path.exists() {
        std::fs::remove_file(path).with_context(|| format!("cannot remove {path:?}"))?;
        sealed::sync_parent(path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use abreast_record::{ClusterId, NodeId};

    use super::*;

    fn voter(root: &Path, level: u32) -> Arc<DataDirectory> {
        let data = DataDirectory::open(&root.join("data"), ClusterId(1), NodeId(1)).unwrap();
        data.raise_format(level).unwrap();
        std::fs::write(data.quorum().join("log"), "log").unwrap();
        std::fs::write(data.quorum().join("snapshot"), "snapshot").unwrap();
        Arc::new(data)
    }

    fn holders(root: &Path) -> Vec<&'static str> {
        let holds = |name: &&str| {
            let files =
                ["log", "snapshot"].map(|file| std::fs::read_to_string(root.join(name).join("quorum").join(file)));
            assert_eq!(files[0].is_ok(), files[1].is_ok());
            files[0].as_ref().is_ok_and(|log| log == "log")
        };
        ["data", "a", "b"].into_iter().filter(holds).collect()
    }

    #[test]
    fn the_log_follows_the_setting() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let data = voter(root, 2);
        for wanted in [None, Some("a"), Some("a"), Some("b"), None, Some("a"), Some("data"), None] {
            let directory = open_directory(&data, wanted.map(|name| root.join(name)).as_deref()).unwrap();
            let name = wanted.unwrap_or("data");
            assert_eq!((directory.path(), holders(root)), (&*root.join(name), vec![name]));
        }
    }

    #[test]
    fn at_level_1_the_log_stays_where_the_first_release_looks() {
        let root = tempfile::tempdir().unwrap();
        let directory = open_directory(&voter(root.path(), 1), Some(&root.path().join("a"))).unwrap();
        assert_eq!((directory.path(), holders(root.path())), (&*root.path().join("data"), vec!["data"]));
    }

    #[test]
    fn a_missing_log_and_a_second_log_are_refused() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let data = voter(root, 2);
        open_directory(&data, Some(&root.join("a"))).unwrap();
        std::fs::rename(root.join("a"), root.join("b")).unwrap();
        assert!(open_directory(&data, None).unwrap_err().to_string().contains("is neither there nor in"));
        open_directory(&data, Some(&root.join("b"))).unwrap();
        std::fs::write(data.quorum().join("log"), "another log").unwrap();
        assert!(open_directory(&data, None).unwrap_err().to_string().contains("hold different Raft logs"));
        assert_eq!(std::fs::read_to_string(root.join("b/quorum/log")).unwrap(), "log");
    }
}
