//! One shard's own copy of the metadata, so that a request takes no lock and writes no memory that shards share.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use abreast_record::NodeId;

use super::ControllerHandle;
use crate::metadata::Image;

/// Gives what a [`ControllerHandle`] would give at this moment. Each call reads one atomic counter, and goes to the
/// shared value only if that has changed.
pub struct ShardSnapshot {
    source: RefCell<ControllerHandle>,
    /// A clone of the image, so that its reference count is the shard's own. The clone shares nearly all its memory.
    image: RefCell<Arc<Image>>,
    active_node: Cell<Option<NodeId>>,
}

impl ShardSnapshot {
    pub fn new(mut source: ControllerHandle) -> ShardSnapshot {
        source.view.mark_changed();
        source.active.mark_changed();
        ShardSnapshot { source: source.into(), image: RefCell::default(), active_node: Cell::new(None) }
    }

    pub fn image(&self) -> Arc<Image> {
        let view = &mut self.source.borrow_mut().view;
        if view.has_changed().unwrap_or(true) {
            self.image.replace(Arc::new(Image::clone(&view.borrow_and_update().image)));
        }
        self.image.borrow().clone()
    }

    /// See [`ControllerHandle::active_node`].
    pub fn active_node(&self) -> Option<NodeId> {
        let active = &mut self.source.borrow_mut().active;
        if active.has_changed().unwrap_or(true) {
            self.active_node.set(active.borrow_and_update().as_ref().map(|active| active.node));
        }
        self.active_node.get()
    }
}
