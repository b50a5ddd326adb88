//! Changing users and ACLs. Each change is noted in the history, without its secrets.

use std::net::IpAddr;

use abreast_net::access::{Acl, CLUSTER_NAME, ResourceKind, WILDCARD};
use abreast_net::scram::{DecoySecret, ITERATIONS, Mechanism, Verifier};
use abreast_net::{ErrorCode, Refusal};

use super::Draft;
use crate::metadata::{ANONYMOUS, Change, EventKind, Reason, check_topic_name, check_user_name, describe_acl, quoted};

const MAX_USERS: usize = 10_000;
const MAX_ACLS: usize = 50_000;
const MAX_GROUP_NAME_LEN: usize = 4096;

/// The ACL as it is stored, or what is wrong with it.
fn checked(mut acl: Acl) -> Result<Acl, String> {
    let resource = &acl.resource;
    match resource.kind {
        ResourceKind::Cluster if resource.prefixed => return Err("the cluster has no prefix".into()),
        kind if resource.prefixed
            && (resource.name == WILDCARD || kind == ResourceKind::Topic && resource.name.contains(WILDCARD)) =>
        {
            return Err("a prefix is the beginning of a name, and takes no *".into());
        }
        ResourceKind::Topic if resource.name == WILDCARD => {}
        ResourceKind::Topic if resource.name.contains(WILDCARD) => {
            return Err("* stands only for a whole name; use a prefix, as with --prefixed".into());
        }
        ResourceKind::Topic => check_topic_name(&resource.name).map_err(|refusal| refusal.message)?,
        ResourceKind::Group if (1..=MAX_GROUP_NAME_LEN).contains(&resource.name.len()) => {}
        ResourceKind::Group => return Err(format!("a group's name has from 1 to {MAX_GROUP_NAME_LEN} bytes")),
        _ if resource.name == CLUSTER_NAME => {}
        _ => return Err(format!("the cluster's name in an ACL is {CLUSTER_NAME}")),
    }
    if acl.user != WILDCARD && acl.user != ANONYMOUS {
        check_user_name(&acl.user)?;
    }
    if acl.host != WILDCARD {
        let address: IpAddr =
            acl.host.parse().map_err(|_| format!("the host {} is not * or an IP address", quoted(&acl.host)))?;
        acl = acl.at(address);
    }
    Ok(acl)
}

pub(super) fn alter_acls(draft: &mut Draft, add: Vec<Acl>, remove: Vec<Acl>) -> Result<(), Refusal> {
    let add: Result<Vec<_>, _> = add.into_iter().map(checked).collect();
    let add = add.map_err(|problem| Refusal::new(ErrorCode::InvalidRequest, problem))?;
    let acls = &draft.image().acls;
    if acls.len() + add.iter().filter(|acl| !acls.contains(acl)).count() > MAX_ACLS {
        return Err(Refusal::new(ErrorCode::PolicyViolation, format!("a cluster has at most {MAX_ACLS} ACLs")));
    }
    for (acl, is_wanted) in remove.into_iter().map(|acl| (acl, false)).chain(add.into_iter().map(|acl| (acl, true))) {
        if draft.image().acls.contains(&acl) != is_wanted {
            let (reason, verb) = if is_wanted { (Reason::Requested, "added") } else { (Reason::Removed, "removed") };
            draft.note(None, None, EventKind::Access, reason, format!("an ACL was {verb}: {}", describe_acl(&acl)));
            draft.push(if is_wanted { Change::AddAcl(acl) } else { Change::RemoveAcl(acl) });
        }
    }
    Ok(())
}

pub(super) fn alter_user(
    draft: &mut Draft,
    name: &str,
    set: Vec<Verifier>,
    delete: &[Mechanism],
) -> Result<(), Refusal> {
    let unacceptable = |problem| Refusal::new(ErrorCode::UnacceptableCredential, problem);
    check_user_name(name).map_err(unacceptable)?;
    if !set.iter().all(Verifier::is_well_formed) {
        let (least, most) = ITERATIONS.into_inner();
        return Err(unacceptable(format!("a password needs a salt, and from {least} to {most} iterations")));
    }
    let users = &draft.image().users;
    let mut verifiers = users.get(name).to_vec();
    if verifiers.is_empty() && users.len() >= MAX_USERS && !set.is_empty() {
        return Err(Refusal::new(ErrorCode::PolicyViolation, format!("a cluster has at most {MAX_USERS} users")));
    }
    if verifiers.extract_if(.., |old| delete.contains(&old.mechanism)).count() == 0 && set.is_empty() {
        let message = match verifiers.is_empty() {
            true => format!("there is no user {} with a password", quoted(name)),
            false => format!("user {} has no password for that mechanism", quoted(name)),
        };
        return Err(Refusal::new(ErrorCode::ResourceNotFound, message));
    }
    for verifier in set {
        verifiers.retain(|old| old.mechanism != verifier.mechanism);
        verifiers.push(verifier);
    }
    verifiers.sort_by_key(|verifier| verifier.mechanism);
    let (reason, what) = if verifiers.is_empty() {
        (Reason::Removed, "was deleted")
    } else {
        (Reason::Requested, "had a password changed")
    };
    draft.note(None, None, EventKind::Access, reason, format!("user {} {what}", quoted(name)));
    if draft.image().users.decoy_secret.is_none() {
        draft.push(Change::DecoySecret(DecoySecret::random()));
    }
    draft.push(Change::User(name.into(), verifiers));
    Ok(())
}
