//! `abreast cluster status` and `abreast cluster safe-to-stop`, which give their answer in the exit code.

use std::time::Duration;

use abreast_client::{Client, Error, ErrorCode, ErrorKind, Health, NodeId, Versions};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::NegativeAnswer;
use super::options::ConnectionOptions;
use super::output::{self, json_or_line, or_unknown, pluralize};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The status is shown without the nodes' versions if finding those out takes longer than this.
const VERSIONS_TIMEOUT: Duration = Duration::from_secs(3);
/// The value of `--wait` when it is given without a number.
pub(super) const DEFAULT_WAIT_SECONDS: &str = "600";

/// Repeats `query` until `is_done` accepts its result or `wait` seconds have passed, and returns the last result.
/// During that time it also retries errors that mean that the nodes are not up yet.
async fn poll<T>(
    connection: &ConnectionOptions,
    wait: Option<u32>,
    query: impl AsyncFn(&Client) -> Result<T, Error>,
    is_done: impl Fn(&T) -> bool,
) -> anyhow::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(wait.unwrap_or(0).into());
    let is_transient = |error: &anyhow::Error| {
        let kinds = [ErrorKind::Unreachable, ErrorKind::TimedOut, ErrorKind::Refused(ErrorCode::NotController)];
        error.downcast_ref::<Error>().is_some_and(|error| kinds.contains(&error.kind()))
    };
    loop {
        let poll_connected = async |client: &Client| loop {
            let answer = query(client).await?;
            if is_done(&answer) || Instant::now() >= deadline {
                return Ok(answer);
            }
            sleep(POLL_INTERVAL).await;
        };
        match connection.with_client(poll_connected).await {
            Err(error) if is_transient(&error) && Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

pub(super) async fn safe_to_stop(
    connection: &ConnectionOptions,
    node: NodeId,
    wait: Option<u32>,
) -> anyhow::Result<()> {
    let reasons =
        poll(connection, wait, async |client| client.admin().reasons_not_to_stop(node).await, Vec::is_empty).await?;
    let text = match reasons.is_empty() {
        true => format!("It is safe to stop node {node}."),
        false => format!("It is not safe to stop node {node}:\n  {}", reasons.join("\n  ")),
    };
    // The exit code carries the answer, so a failure to print must not change it.
    let _ = json_or_line(connection.json, json!({"node": node, "safe": reasons.is_empty(), "reasons": reasons}), text);
    if reasons.is_empty() { Ok(()) } else { Err(NegativeAnswer.into()) }
}

pub(super) async fn status(connection: &ConnectionOptions, wait: Option<u32>, nodes: usize) -> anyhow::Result<()> {
    let query_status = async |client: &Client| {
        let admin = client.admin();
        let (health, versions) = tokio::join!(admin.health(), timeout(VERSIONS_TIMEOUT, admin.versions()));
        let mut health = health?;
        let brokers = health.nodes.iter().filter(|node| node.broker).count();
        if brokers < nodes {
            health.problems.push(format!("{brokers} of {nodes} nodes that hold partitions have joined"));
        }
        Ok((health, versions.ok().and_then(Result::ok)))
    };
    let (health, versions) = poll(connection, wait, query_status, |(health, _)| health.problems.is_empty()).await?;
    let printed = if connection.json {
        output::line(to_json(&health, versions.as_ref()))
    } else {
        print(&health, versions.as_ref())
    };
    if health.problems.is_empty() { Ok(printed?) } else { Err(NegativeAnswer.into()) }
}

fn version_of(versions: Option<&Versions>, id: NodeId) -> Option<&str> {
    versions?.nodes.iter().find(|node| node.id == id)?.version.as_deref()
}

/// The feature level, and what the operator can do about it if it is not the highest.
fn describe_level(Versions { feature_level: level, highest_feature_level: highest, nodes, .. }: &Versions) -> String {
    if level >= highest {
        format!("Feature level {level}")
    } else if nodes.iter().all(|node| node.highest_feature_level == Some(*highest)) {
        format!("Feature level {level}; `abreast cluster upgrade` raises it to {highest}")
    } else {
        format!("Feature level {level}; it can be raised to {highest} once every node is up and runs the new binary")
    }
}

fn to_json(health: &Health, versions: Option<&Versions>) -> serde_json::Value {
    // Without a controller, the metadata does not show which nodes and replicas have failed since.
    let if_known = |count| health.controller.and(Some(count));
    let nodes = health.nodes.iter().map(|node| {
        let state = if health.controller.is_some() { json!(node.state) } else { json!("unknown") };
        json!({
            "id": node.id, "address": node.address, "state": state, "broker": node.broker, "voter": node.voter.is_some(),
            "draining": node.draining, "replicas": node.replicas, "leaders": if_known(node.leaders),
            "out_of_sync": if_known(node.out_of_sync),
            "version": version_of(versions, node.id),
        })
    });
    json!({
        "healthy": health.problems.is_empty(),
        "problems": health.problems,
        "controller": health.controller,
        "feature_level": versions.map(|versions| versions.feature_level),
        "highest_feature_level": versions.map(|versions| versions.highest_feature_level),
        "possible_losses": health.possible_losses,
        "partitions": {
            "total": health.partitions, "offline": if_known(health.offline), "under_min_isr": if_known(health.under_minimum),
            "under_replicated": if_known(health.under_replicated), "moving": if_known(health.moving),
        },
        "nodes": nodes.collect::<Vec<_>>(),
    })
}

fn print(health: &Health, versions: Option<&Versions>) -> std::io::Result<()> {
    let is_known = health.controller.is_some();
    let Health { under_replicated, under_minimum, offline, moving, .. } = health;
    let counts = format!(
        "{under_replicated} under-replicated, {under_minimum} below the minimum, {offline} offline, {moving} moving"
    );
    output::line(format_args!(
        "{}: {}, {}, {}",
        if health.problems.is_empty() { "Healthy" } else { "Unwell" },
        pluralize(health.nodes.len() as u64, "node"),
        pluralize(health.partitions, "partition"),
        if is_known { &counts } else { "whose state is unknown" },
    ))?;
    health.problems.iter().try_for_each(|problem| output::line(format_args!("  {problem}")))?;
    if health.possible_losses > 0 {
        let times = pluralize(health.possible_losses, "time");
        output::line(format_args!(
            "  in the past, a partition may have lost committed records ({times}); `abreast events` says where"
        ))?;
    }
    output::line(versions.map_or("Feature level unknown".into(), describe_level))?;
    let rows = health.nodes.iter().map(|node| {
        let vote = match (health.controller == Some(node.id), &node.voter) {
            (true, _) => "active",
            (false, Some(_)) => "voter",
            (false, None) => "-",
        };
        let state = if is_known { node.state.to_string() } else { "unknown".into() };
        let state = if node.draining { format!("{state}, draining") } else { state };
        let [replicas, leaders, out_of_sync] =
            [Some(node.replicas), is_known.then_some(node.leaders), is_known.then_some(node.out_of_sync)]
                .map(|count| if node.broker { or_unknown(count) } else { "-".into() });
        [
            node.id.to_string(),
            node.address.clone(),
            state,
            vote.into(),
            replicas,
            leaders,
            out_of_sync,
            or_unknown(version_of(versions, node.id)),
        ]
    });
    output::table(["Node", "Address", "State", "Controller", "Replicas", "Leaders", "Out of sync", "Version"], rows)
}
