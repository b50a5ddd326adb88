//! What a blank node does, given the voters' answers. This is pure.

use std::collections::{BTreeMap, BTreeSet};

use abreast_record::{ClusterId, NodeId};

use super::Standing;
use crate::controller::quorum::{Contacts, Founders, VoterId};

/// How a blank node becomes a member of a cluster.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// As one of the first voters.
    Found(ClusterId, Founders),
    Join(ClusterId),
}

/// `answers` has an entry for each of `voters`, also for this node if it is one. The error says what the node waits for.
pub(super) fn decide(
    own_name: &str,
    me: VoterId,
    voters: &Contacts,
    answers: &BTreeMap<NodeId, Result<Standing, String>>,
) -> Result<Decision, String> {
    let mut clusters = BTreeMap::<ClusterId, Founders>::new();
    let mut recovered = BTreeSet::<ClusterId>::new();
    let mut founders = Founders::new();
    let mut obstacles = Vec::new();
    for voter in voters {
        let node = voter.node;
        match &answers[&node] {
            Err(error) => obstacles.push(format!("voter {node} at {error}")),
            Ok(Standing::Blank { name, .. } | Standing::Member { name, .. }) if name != own_name => {
                obstacles.push(format!("voter {node} has the cluster.id {name:?}, and this node has {own_name:?}"));
            }
            Ok(Standing::Blank { voters: theirs, .. }) if theirs != voters => {
                obstacles.push(format!("voter {node} has another controller.quorum.voters"));
            }
            Ok(Standing::Blank { id, .. }) => drop(founders.insert(*id, voter.address.clone())),
            Ok(Standing::Member { cluster, founders, former, .. }) => {
                clusters.entry(*cluster).or_default().extend(founders.clone());
                recovered.extend(former);
            }
        }
    }
    clusters.retain(|cluster, _| !recovered.contains(cluster));
    match clusters.pop_first() {
        Some(_) if !clusters.is_empty() => Err("the voters hold data from different foundings".into()),
        // Another founder has decided first. This node has not voted yet, because it is still blank.
        Some((cluster, founders)) if founders.contains_key(&me) => Ok(Decision::Found(cluster, founders)),
        Some((cluster, _)) => Ok(Decision::Join(cluster)),
        None if !obstacles.is_empty() => Err(obstacles.join("; ")),
        None if !founders.contains_key(&me) => Err("the voters have not founded it yet".into()),
        None => {
            Ok(Decision::Found(ClusterId(founders.keys().fold(0, |sum, id| id.disk.0.wrapping_add(sum))), founders))
        }
    }
}

#[cfg(test)]
mod tests {
    use abreast_record::DirectoryId;

    use super::*;
    use crate::controller::quorum::Contact;

    fn id(node: u32, disk: u64) -> VoterId {
        VoterId { node: NodeId(node), disk: DirectoryId(disk) }
    }

    fn voters() -> Contacts {
        (1..=3).map(|node| Contact { node: NodeId(node), address: format!("host{node}:1") }).collect()
    }

    fn blank(node: u32, disk: u64) -> Result<Standing, String> {
        Ok(Standing::Blank { name: "c".into(), id: id(node, disk), voters: voters() })
    }

    fn founders() -> Founders {
        (1..=3).map(|node| (id(node, 10 * u64::from(node)), format!("host{node}:1"))).collect()
    }

    fn member(cluster: u64, former: &[u64]) -> Result<Standing, String> {
        let former = former.iter().copied().map(ClusterId).collect();
        Ok(Standing::Member { name: "c".into(), cluster: ClusterId(cluster), founders: founders(), former })
    }

    fn decided(me: VoterId, answers: [Result<Standing, String>; 3]) -> Result<Decision, String> {
        decide("c", me, &voters(), &(1..).map(NodeId).zip(answers).collect())
    }

    #[test]
    fn a_cluster_is_founded_only_when_every_voter_is_blank() {
        let founded = Ok(Decision::Found(ClusterId(60), founders()));
        assert_eq!(decided(id(1, 10), [blank(1, 10), blank(2, 20), blank(3, 30)]), founded);
        assert_eq!(decided(id(2, 20), [member(60, &[]), blank(2, 20), Err("down".into())]), founded);
        assert!(decided(id(1, 10), [blank(1, 10), blank(2, 20), Err("down".into())]).unwrap_err().contains("voter 3"));
        assert!(decided(id(4, 40), [blank(1, 10), blank(2, 20), blank(3, 30)]).is_err());
    }

    #[test]
    fn a_voter_that_lost_its_disk_only_joins() {
        assert_eq!(
            decided(id(1, 11), [blank(1, 11), blank(2, 21), member(60, &[])]),
            Ok(Decision::Join(ClusterId(60)))
        );
    }

    #[test]
    fn a_node_never_guesses_between_clusters() {
        let between = |former: &[u64]| decided(id(1, 11), [blank(1, 11), member(60, &[]), member(70, former)]);
        assert!(between(&[]).unwrap_err().contains("different foundings"));
        assert_eq!(between(&[60]), Ok(Decision::Join(ClusterId(70))));
        let answers = (1..).map(NodeId).zip([blank(1, 11), member(60, &[]), member(60, &[])]).collect();
        assert!(decide("other", id(4, 1), &voters(), &answers).unwrap_err().contains("cluster.id"));
    }
}
