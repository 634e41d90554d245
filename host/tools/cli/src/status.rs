//! `sateen status`.

mod figures;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use sateen_jobs::JobHandle;
use sateen_spec::MASTER;
use sateen_status::{
    Activity, InstanceStatus, NodeStatus, PendingStatus, ServerShards, ShardsStatus, Status,
};
use tokio::time::timeout;

use crate::Result;
use crate::output::{self, json_line, plain, say, say_json, table, unless_closed};

/// The interval of `--watch`, which polls, since memory and CPU use change without notice.
const REFRESH: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(crate) async fn status(job: &str, watch: bool, json: bool) -> Result {
    let handle = JobHandle::named(job).await?;
    if !watch {
        let status = handle.site.status().await?;
        return if json { say_json(&status) } else { say(describe(&status)) };
    }
    let (redraws, mut shown) = (io::stdout().is_terminal() && !json, String::new());
    loop {
        let status = handle.site.status().await?;
        let text = match (json, redraws) {
            (true, _) => json_line(&status)?,
            (_, true) => format!("{CLEAR_SCREEN}{}", plain(describe(&status))),
            _ => plain(describe(&status)) + "\n",
        };
        if text != shown
            && let closed @ Err(_) = writeln!(io::stdout(), "{text}")
        {
            return unless_closed(closed);
        }
        if status.state.is_final() {
            return Ok(());
        }
        shown = text;
        let _ = timeout(REFRESH, handle.site.ended()).await;
    }
}

/// The metrics and the last checkpoint, a line each.
pub(crate) fn results(status: &Status) -> impl Iterator<Item = String> {
    let metrics = output::metrics(status, ": ").into_iter();
    metrics.chain(status.checkpoint.iter().map(|path| format!("checkpoint: {}", path.display())))
}

/// Such as "clicks: running at step 7". A job without servers has no steps.
pub(crate) fn headline(Status { name, state, activity, step, plugins, .. }: &Status) -> String {
    let state = activity
        .filter(|it| *it == Activity::Stopping)
        .map_or(state.to_string(), |it| it.to_string());
    match plugins.optimizers.is_empty() {
        true => format!("{name}: {state}"),
        false => format!("{name}: {state} at step {step}"),
    }
}

/// Such as "scaling out: copied 3 of 32 shards". `None` if nothing is going on.
pub(crate) fn activity(status: &Status) -> Option<String> {
    let activity = status
        .activity
        .filter(|it| !matches!(it, Activity::Ready | Activity::Starting | Activity::Stopping))?;
    let mut details = Vec::new();
    if let Some(ShardsStatus { count, short_of_copies, copied, to_copy, .. }) = status.shards {
        details.extend(
            (short_of_copies > 0)
                .then(|| format!("{short_of_copies} of {count} shards are short of copies")),
        );
        details.extend(
            (to_copy > 0).then(|| format!("copied {copied} of {} shards", copied + to_copy)),
        );
    }
    Some(match details.is_empty() {
        true => activity.to_string(),
        false => format!("{activity}: {}", details.join("; ")),
    })
}

fn describe(status: &Status) -> String {
    let mut lines = vec![headline(status)];
    lines.extend(activity(status));
    lines.extend(status.bottleneck.iter().map(|it| format!("bottleneck: {}", it.text)));
    lines.extend(status.reason.iter().map(|reason| format!("reason: {reason}")));
    let zookeeper = status.store.iter().filter(|store| status.supervised && *store != "embedded");
    lines.extend(zookeeper.map(|store| format!("ZooKeeper: {store}")));
    lines.extend(output::plugins(&status.plugins));
    lines.extend(results(status));

    let instances = || {
        let groups = status.groups.iter();
        groups.flat_map(|(name, group)| {
            group.instances.iter().map(move |it| (format!("{name}/{}", it.id), it))
        })
    };
    let master = &status.master;
    let restarts = master.epoch.saturating_sub(1).to_string();
    let leader = master.memory_bytes.map(|memory| {
        let (pid, time) = (or_dash(master.pid), or_dash(master.cpu_seconds.map(seconds)));
        [MASTER, "running", &master.node, &pid, &restarts, "-", &time, &output::bytes(memory), ""]
            .map(String::from)
    });
    let standbys = master.standbys.iter().map(|pid| {
        [MASTER, "standing by", &master.node, &pid.to_string(), "-", "-", "-", "-", ""]
            .map(String::from)
    });
    let masters = leader.into_iter().chain(standbys);
    let header = [
        "CONTAINER",
        "STATE",
        "NODE",
        "PID",
        "RESTARTS",
        "CPUS",
        "CPU TIME",
        "MEMORY",
        "LAST EXIT",
    ];
    lines.push(format!("\n{}", table(header, masters.chain(instances().map(row)))));
    let server_shards = Vec::from_iter(
        instances().filter_map(|(name, it)| Some(server_row(name, it.shards.as_ref()?))),
    );
    if !server_shards.is_empty() {
        lines.push(format!(
            "\n{}",
            table(["SERVER", "SHARDS", "BACKUPS", "PARAMETERS", "LOAD"], server_shards.into_iter())
        ));
    }
    lines.extend(figures::tables(status).map(|table| format!("\n{table}")));
    if !status.services.is_empty() {
        let rows = status.services.iter().flat_map(|(name, endpoints)| {
            endpoints
                .iter()
                .map(|it| [name.clone(), or_dash(it.container.as_ref()), it.address.clone()])
        });
        lines.push(format!("\n{}", table(["SERVICE", "CONTAINER", "ADDRESS"], rows)));
    }

    for (name, pending) in instances().filter_map(|(name, it)| Some((name, it.pending.as_ref()?))) {
        let PendingStatus { reason, nodes } = pending;
        if nodes.is_empty() {
            lines.push(format!("\n{name} is pending: {reason}"));
            continue;
        }
        lines.push(format!("\n{name} is pending, because no node takes it:"));
        lines.extend(nodes.iter().map(|(node, reason)| format!("  {node}: {reason}")));
        lines.extend((nodes.len() < status.nodes.len()).then(|| format!("  in all, {reason}")));
    }
    let in_use =
        Vec::from_iter(status.nodes.iter().filter(|node| node.containers > 0).map(node_row));
    if status.nodes.len() > 1 && !in_use.is_empty() {
        lines.push(format!(
            "\n{}",
            table(["NODE", "RACK", "CONTAINERS", "CPUS", "MEMORY"], in_use.into_iter())
        ));
    }
    lines.join("\n")
}

fn row((name, it): (String, &InstanceStatus)) -> [String; 9] {
    let unready = it.state == sateen_status::InstanceState::Running && !it.ready;
    [
        name,
        if unready { "running, not ready".into() } else { it.state.to_string() },
        or_dash(it.node.as_ref()),
        or_dash(it.pid),
        it.restarts.to_string(),
        or_dash(it.cpus),
        or_dash(it.cpu_seconds.map(seconds)),
        of(or_dash(it.memory_bytes.map(output::bytes)), it.memory_limit_bytes.map(output::bytes)),
        it.exit.clone().unwrap_or_default(),
    ]
}

fn server_row(name: String, it: &ServerShards) -> [String; 5] {
    let memory = of(output::bytes(it.used_bytes), Some(output::bytes(it.limit_bytes)));
    [
        name,
        it.owned.to_string(),
        (it.copies - it.owned).to_string(),
        memory,
        sateen_status::percent(it.load),
    ]
}

fn node_row(node: &NodeStatus) -> [String; 5] {
    [
        node.name.clone(),
        node.rack.clone(),
        node.containers.to_string(),
        of(node.cpus_taken.to_string(), node.cpus.map(|cpus| cpus.to_string())),
        of(output::bytes(node.memory_taken_bytes), node.memory_bytes.map(output::bytes)),
    ]
}

fn of(used: String, limit: Option<String>) -> String {
    limit.map_or(used.clone(), |limit| format!("{used} of {limit}"))
}

fn seconds(seconds: f64) -> String {
    format!("{seconds:.1} s")
}

fn or_dash(cell: Option<impl ToString>) -> String {
    cell.map_or("-".into(), |cell| cell.to_string())
}
