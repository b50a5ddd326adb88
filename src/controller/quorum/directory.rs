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
    let identity = data.identity();
    let open = |path: &Path| match is_same_directory(path, data.path()) {
        true => Ok(data.clone()),
        false => DataDirectory::open(path, identity.cluster, identity.node).map(Arc::new),
    };
    let wanted = wanted.filter(|&path| !is_same_directory(path, data.path()));
    if data.format() < FeatureLevel(2).format() {
        if wanted.is_some() {
            tracing::warn!(
                "the Raft log stays in the data directory for now, because metadata.log.dir needs feature level 2 and \
                 this node has not yet stored that level; the log moves at the first start after it has"
            );
        }
        return Ok(data.clone());
    }
    let location_file = data.quorum().join(LOCATION_FILE);
    let location = check_directory(data.path(), wanted)?;
    let target_path = wanted.unwrap_or(data.path());
    let source = match &location {
        None if wanted.is_none() => return Ok(data.clone()),
        None => {
            // A voter with no log gets its new identity here, so that a log in the other directory is never adopted.
            log::LogStore::open(&data.quorum(), identity.node, data.reserve())?;
            data.clone()
        }
        Some(previous) if has_log(previous) => open(previous)?,
        // The operator has moved the directory, or its mount point.
        Some(_) => open(target_path)?,
    };
    let is_in_place = is_same_directory(source.path(), target_path);
    let target = if is_in_place { source.clone() } else { open(target_path).context("cannot use metadata.log.dir")? };
    if !is_in_place {
        copy_log(&source, &target)?;
    }
    // This step decides which copy counts. A copy that a crash leaves behind is never used again.
    match wanted.map(std::path::absolute).transpose()? {
        Some(path) if location.as_ref() == Some(&path) => {}
        Some(path) => data.reserve().retry_if_disk_full(|| sealed::save(&location_file, data.format(), &path))?,
        None => remove(&location_file)?,
    }
    for old in [&source, data].into_iter().filter(|old| !Arc::ptr_eq(old, &target)) {
        remove(&old.quorum().join(log::FILE))?;
        remove(&old.quorum().join(machine::FILE))?;
    }
    Ok(target)
}

/// Checks the paths, and changes nothing. Returns the other directory that the Raft log was last in, if there is one.
pub fn check_directory(data: &Path, wanted: Option<&Path>) -> anyhow::Result<Option<PathBuf>> {
    let location_file = data.join("quorum").join(LOCATION_FILE);
    let location = sealed::load::<PathBuf>(&location_file)?;
    if let Some(previous) = &location {
        ensure!(
            has_log(previous) || has_log(wanted.unwrap_or(data)),
            "this voter's Raft log is missing from {previous:?}; check metadata.log.dir and the mount. If the log is \
             lost, remove {location_file:?}, and this voter will refill from the others"
        );
    }
    if let Some(wanted) = wanted.filter(|wanted| !wanted.is_dir()) {
        ensure!(!wanted.exists(), "metadata.log.dir is {wanted:?}, which is a file and not a directory");
        let parent = wanted.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(
            parent.is_dir(),
            "metadata.log.dir is {wanted:?}, but {parent:?} is not a directory; is its disk mounted?"
        );
    }
    Ok(location)
}

/// The directory that holds the Raft log of a node that is not running. `None` if the node has none.
pub fn log_directory(data: &Path, wanted: Option<&Path>) -> anyhow::Result<Option<PathBuf>> {
    let candidates = match check_directory(data, wanted)? {
        Some(previous) => vec![previous, wanted.unwrap_or(data).to_owned()],
        None => vec![data.to_owned()],
    };
    Ok(candidates.into_iter().find(|directory| has_log(directory)))
}

/// For a node whose Raft log has been removed on purpose, so that it no longer looks for the log.
pub fn forget_location(data: &DataDirectory) -> anyhow::Result<()> {
    remove(&data.quorum().join(LOCATION_FILE))
}

fn is_same_directory(left: &Path, right: &Path) -> bool {
    left.canonicalize().is_ok_and(|left| right.canonicalize().is_ok_and(|right| left == right))
}

fn has_log(directory: &Path) -> bool {
    directory.join("quorum").join(log::FILE).exists()
}

/// The log is copied after the snapshot. So a directory that has the log has the snapshot too.
fn copy_log(from: &DataDirectory, to: &DataDirectory) -> anyhow::Result<()> {
    let read = |directory: &DataDirectory, name| {
        let path = directory.quorum().join(name);
        path.exists().then(|| std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))).transpose()
    };
    let Some(log) = read(from, log::FILE)? else { bail!("{:?} has no Raft log", from.quorum()) };
    ensure!(
        read(to, log::FILE)?.is_none_or(|existing| existing == log),
        "this voter's Raft log cannot move to {:?}, which holds another Raft log; remove that directory",
        to.quorum()
    );
    match read(from, machine::FILE)? {
        Some(snapshot) => sealed::replace(&to.quorum().join(machine::FILE), &snapshot)?,
        None => remove(&to.quorum().join(machine::FILE))?,
    }
    sealed::replace(&to.quorum().join(log::FILE), &log)?;
    tracing::info!("moving the Raft log from {:?} to {:?}", from.quorum(), to.quorum());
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
        log::LogStore::open(&data.quorum(), NodeId(1), data.reserve()).unwrap();
        std::fs::copy(data.quorum().join("log"), root.join("original")).unwrap();
        std::fs::write(data.quorum().join("snapshot"), "snapshot").unwrap();
        Arc::new(data)
    }

    fn holders(root: &Path) -> Vec<&'static str> {
        let holds = |name: &&str| {
            let files =
                ["log", "snapshot"].map(|file| std::fs::read_to_string(root.join(name).join("quorum").join(file)));
            assert_eq!(files[0].is_ok(), files[1].is_ok());
            files[0].as_ref().is_ok_and(|log| *log == std::fs::read_to_string(root.join("original")).unwrap())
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
        for wanted in [None, Some(root.join("a"))] {
            assert!(open_directory(&data, wanted.as_deref()).unwrap_err().to_string().contains("is missing from"));
        }
        assert!(!root.join("a").exists());
        open_directory(&data, Some(&root.join("b"))).unwrap();
        std::fs::remove_file(data.quorum().join(LOCATION_FILE)).unwrap();
        let refused = open_directory(&data, Some(&root.join("b"))).unwrap_err();
        assert!(refused.to_string().contains("holds another Raft log"));
        assert_eq!(std::fs::read(root.join("b/quorum/log")).unwrap(), std::fs::read(root.join("original")).unwrap());
    }

    #[test]
    fn a_mistyped_path_and_a_file_are_refused() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let data = voter(root, 2);
        for (wanted, cause) in [("typo/a", "is its disk mounted"), ("original", "is a file")] {
            assert!(open_directory(&data, Some(&root.join(wanted))).unwrap_err().to_string().contains(cause));
        }
        assert_eq!(holders(root), ["data"]);
    }

    #[test]
    fn a_move_that_a_crash_cut_short_is_finished() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let data = voter(root, 2);
        for has_saved_location in [true, false] {
            open_directory(&data, Some(&root.join("a"))).unwrap();
            for file in ["log", "snapshot"] {
                std::fs::copy(root.join("a/quorum").join(file), data.quorum().join(file)).unwrap();
            }
            if !has_saved_location {
                std::fs::remove_file(data.quorum().join(LOCATION_FILE)).unwrap();
            }
            open_directory(&data, Some(&root.join("a"))).unwrap();
            assert_eq!(holders(root), ["a"]);
        }
    }
}
