//! The Raft state machine: the image of the committed metadata, and its snapshots.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use abreast_storage::{NEWEST_FORMAT, Reserve, StorageError, sealed};
use futures_util::{Stream, StreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine, Snapshot};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use tokio::sync::{Mutex, watch};

use super::Types;
use super::format::SnapshotMeta;
use crate::controller::protocol::Update;
use crate::metadata::{ChangeSet, Image};

pub(super) const FILE: &str = "snapshot";
/// How many of the latest change sets are kept. A node that is further behind is sent the whole image.
const MAX_RECENT_SETS: usize = 128;

/// A snapshot: an image, and the part of the Raft log that the image stands for.
type ImageSnapshot = SnapshotOf<Types, Arc<Image>>;

/// Read access to the metadata that the state machine has applied, and to its latest change sets.
#[derive(Clone)]
pub struct AppliedMetadata {
    image: watch::Sender<Arc<Image>>,
    recent: Rc<RefCell<VecDeque<Arc<ChangeSet>>>>,
}

impl AppliedMetadata {
    pub fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    /// Waits until the metadata is newer than `version`. Returns the update that brings an image of that version up to
    /// date.
    pub async fn update_after(&self, version: u64) -> Update {
        let _ = self.image.subscribe().wait_for(|image| image.version > version).await;
        let recent = self.recent.borrow();
        match recent.iter().position(|set| set.based_on == version) {
            Some(first) => Update::Changes(recent.range(first..).cloned().collect()),
            None => Update::Whole(self.image()),
        }
    }
}

/// The Raft state machine. It owns the image of the committed metadata, and the snapshot file.
///
/// Call [`open`](Self::open), keep the reader that [`applied`](Self::applied) returns, and give the state machine to
/// Raft. Raft builds each snapshot from a clone of the state machine.
#[derive(Clone)]
pub struct MetadataStateMachine {
    path: PathBuf,
    reserve: Reserve,
    meta: SnapshotMetaOf<Types>,
    /// The image as of `meta`. A clone that builds a snapshot keeps the image that it was cloned with.
    image: Arc<Image>,
    applied: AppliedMetadata,
    /// The snapshot that is on disk. The lock is held while the file is replaced.
    stored: Rc<Mutex<Option<ImageSnapshot>>>,
}

impl MetadataStateMachine {
    pub fn open(directory: &Path, reserve: Reserve) -> Result<MetadataStateMachine, StorageError> {
        let path = directory.join(FILE);
        let stored = sealed::load::<(SnapshotMeta, Arc<Image>)>(&path)?;
        let stored = stored.map(|(meta, image)| ImageSnapshot { meta: meta.into(), snapshot: image });
        let (meta, image) = stored.clone().map(|stored| (stored.meta, stored.snapshot)).unwrap_or_default();
        let applied = AppliedMetadata { image: watch::Sender::new(image.clone()), recent: Rc::default() };
        Ok(MetadataStateMachine { path, reserve, meta, image, applied, stored: Rc::new(Mutex::new(stored)) })
    }

    pub fn applied(&self) -> AppliedMetadata {
        self.applied.clone()
    }

    /// Writes the image to the snapshot file, unless the file already holds a later snapshot.
    async fn save_snapshot(&self) -> io::Result<()> {
        let mut stored = self.stored.lock().await;
        if stored.as_ref().is_none_or(|stored| stored.meta.last_log_id <= self.meta.last_log_id) {
            let path = self.path.clone();
            let snapshot = ImageSnapshot { meta: self.meta.clone(), snapshot: self.image.clone() };
            let reserve = self.reserve.clone();
            let saving = tokio::task::spawn_blocking(move || {
                let Snapshot { meta, snapshot: image } = &snapshot;
                let file = (SnapshotMeta::from(meta.clone()), image);
                reserve.retry_if_disk_full(|| sealed::save(&path, image.level.format(), &file))?;
                Ok::<_, StorageError>(snapshot)
            });
            *stored = Some(saving.await?.map_err(io::Error::other)?);
        }
        Ok(())
    }

    /// Returns whether the changes took effect.
    fn apply_set(&mut self, set: ChangeSet) -> io::Result<bool> {
        if set.format > NEWEST_FORMAT {
            return Err(io::Error::other(StorageError::NewerFormat {
                path: self.path.with_file_name("log"),
                found: set.format,
            }));
        }
        if !Arc::make_mut(&mut self.image).apply(&set) {
            return Ok(false);
        }
        let mut recent = self.applied.recent.borrow_mut();
        recent.push_back(Arc::new(set));
        if recent.len() > MAX_RECENT_SETS {
            recent.pop_front();
        }
        self.applied.image.send_replace(self.image.clone());
        Ok(true)
    }
}

impl RaftSnapshotBuilder<Types> for MetadataStateMachine {
    type SnapshotData = Arc<Image>;

    async fn build_snapshot(&mut self) -> io::Result<ImageSnapshot> {
        self.save_snapshot().await?;
        Ok(Snapshot { meta: self.meta.clone(), snapshot: self.image.clone() })
    }
}

impl RaftStateMachine<Types> for MetadataStateMachine {
    type SnapshotData = Arc<Image>;
    type SnapshotBuilder = MetadataStateMachine;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.next().await.transpose()? {
            self.meta.last_log_id = Some(entry.log_id);
            let took_effect = match entry.payload {
                EntryPayload::Blank => true,
                EntryPayload::Normal(set) => self.apply_set(set)?,
                EntryPayload::Membership(members) => {
                    self.meta.last_membership = openraft::StoredMembership::new(Some(entry.log_id), members);
                    true
                }
            };
            if let Some(responder) = responder {
                responder.send(took_effect);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> MetadataStateMachine {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, image: Arc<Image>) -> io::Result<()> {
        self.meta = meta.clone();
        self.image = image;
        self.save_snapshot().await?;
        self.applied.recent.borrow_mut().clear();
        self.applied.image.send_replace(self.image.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<ImageSnapshot>> {
        Ok(self.stored.lock().await.clone())
    }
}
