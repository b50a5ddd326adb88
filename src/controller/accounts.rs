//! Changing users and ACLs. Each change is recorded as an event, which holds no secrets.

use std::net::IpAddr;

use abreast_net::access::{Acl, CLUSTER_NAME, ResourceKind, WILDCARD};
use abreast_net::scram::{DecoySecret, ITERATIONS, Mechanism, Verifier};
use abreast_net::{ErrorCode, Refusal};

use super::Draft;
use crate::metadata::{
    ANONYMOUS, Change, EventKind, MAX_TRANSACTIONAL_ID_LEN, Reason, check_topic_name, check_user_name, describe_acl,
    quoted,
};

const MAX_USERS: usize = 10_000;
const MAX_ACLS: usize = 50_000;
const MAX_GROUP_NAME_LEN: usize = 4096;

/// Checks an ACL, and returns it with its host in the standard form. The error says what is wrong.
pub fn check_acl(mut acl: Acl) -> Result<Acl, String> {
    let resource = &acl.resource;
    match resource.kind {
        ResourceKind::Cluster if resource.prefixed => return Err("an ACL for the cluster cannot be prefixed".into()),
        kind if resource.prefixed
            && (resource.name == WILDCARD || kind == ResourceKind::Topic && resource.name.contains(WILDCARD)) =>
        {
            return Err("a prefix is the beginning of a name, and cannot contain *".into());
        }
        ResourceKind::Topic if resource.name == WILDCARD => {}
        ResourceKind::Topic if resource.name.contains(WILDCARD) => {
            return Err("* stands only for a whole name; use a prefix, as with --prefixed".into());
        }
        ResourceKind::Topic => check_topic_name(&resource.name).map_err(|refusal| refusal.message)?,
        ResourceKind::Group if (1..=MAX_GROUP_NAME_LEN).contains(&resource.name.len()) => {}
        ResourceKind::Group => return Err(format!("a group's name has from 1 to {MAX_GROUP_NAME_LEN} bytes")),
        ResourceKind::TransactionalId if (1..=MAX_TRANSACTIONAL_ID_LEN).contains(&resource.name.len()) => {}
        ResourceKind::TransactionalId => {
            return Err(format!("a transactional id has from 1 to {MAX_TRANSACTIONAL_ID_LEN} bytes"));
        }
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
    let add: Result<Vec<_>, _> = add.into_iter().map(check_acl).collect();
    let add = add.map_err(|problem| Refusal::new(ErrorCode::InvalidRequest, problem))?;
    let acls = &draft.image().acls;
    if acls.len() + add.iter().filter(|acl| !acls.contains(acl)).count() > MAX_ACLS {
        return Err(Refusal::new(ErrorCode::PolicyViolation, format!("a cluster has at most {MAX_ACLS} ACLs")));
    }
    for (acl, is_add) in remove.into_iter().map(|acl| (acl, false)).chain(add.into_iter().map(|acl| (acl, true))) {
        if draft.image().acls.contains(&acl) != is_add {
            let (reason, verb) = if is_add { (Reason::Requested, "added") } else { (Reason::Removed, "removed") };
            draft.record_event(
                None,
                None,
                EventKind::Access,
                reason,
                format!("an ACL was {verb}: {}", describe_acl(&acl)),
            );
            draft.push(if is_add { Change::AddAcl(acl) } else { Change::RemoveAcl(acl) });
        }
    }
    Ok(())
}

/// Deletes the user's passwords for the mechanisms in `delete`, and then stores the passwords in `set`.
pub(super) fn alter_user(
    draft: &mut Draft,
    name: &str,
    set: Vec<Verifier>,
    delete: &[Mechanism],
) -> Result<(), Refusal> {
    let unacceptable = |problem| Refusal::new(ErrorCode::UnacceptableCredential, problem);
    check_user_name(name).map_err(unacceptable)?;
    if !set.iter().all(Verifier::is_well_formed) {
        let (min, max) = ITERATIONS.into_inner();
        return Err(unacceptable(format!("a password needs a salt, and from {min} to {max} iterations")));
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
    let (reason, action) = if verifiers.is_empty() {
        (Reason::Removed, "was deleted")
    } else {
        (Reason::Requested, "had a password changed")
    };
    draft.record_event(None, None, EventKind::Access, reason, format!("user {} {action}", quoted(name)));
    if draft.image().users.decoy_secret.is_none() {
        draft.push(Change::DecoySecret(DecoySecret::random()));
    }
    draft.push(Change::User(name.into(), verifiers));
    Ok(())
}
