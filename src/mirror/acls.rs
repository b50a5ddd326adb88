//! Copies the source's ACLs. The metadata says which ACLs are copies, so any node can do this at any time.

use std::collections::BTreeSet;

use super::source::Source;
use super::{edit, translate};
use crate::broker::Broker;
use crate::controller::MirrorEdit;

const ACLS_AT_ONCE: usize = 500;

/// Adds the source's ACLs that this cluster lacks, and removes the copies of those that the source no longer has.
pub(super) async fn copy(broker: &Broker, source: &Source) -> anyhow::Result<()> {
    if !broker.image().follows_source_acls() {
        return Ok(());
    }
    let wanted: BTreeSet<_> = source.acls().await?.iter().filter_map(|acl| translate::acl(acl).ok()).collect();
    let image = broker.image();
    let added = wanted.iter().filter(|acl| !image.acls.contains(acl)).map(|acl| (acl, true));
    let removed = image.mirrored_acls.iter().filter(|acl| !wanted.contains(acl)).map(|acl| (acl, false));
    let mut changes: Vec<_> = added.chain(removed).collect();
    // The changes that take rights away go first, so that nobody has too many rights in between.
    changes.sort_by_key(|&(acl, is_added)| acl.allows == is_added);
    for changes in changes.chunks(ACLS_AT_ONCE) {
        let pick = |added| changes.iter().filter(|change| change.1 == added).map(|change| change.0.clone()).collect();
        edit(broker, MirrorEdit::Acls { add: pick(true), remove: pick(false) }).await?;
    }
    Ok(())
}
