//! The `[groups]` tables, and the order among them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use sateen_model::{DEFAULT, Mode, Resources, suggest};
use sateen_spec::{Condition, Group, MASTER, MAX_INSTANCES, Needs, Readiness, SERVERS};

use crate::section::Section;

/// The most groups, since checking their start order takes quadratic time.
const MAX_GROUPS: usize = 256;
/// The keys that say how a group's processes are started.
const OF_LAUNCHES: [&str; 8] =
    ["command", "distributed", "env", "files", "cpus", "memory", "reserved_memory", "placement"];

pub(super) fn read(
    top: &mut Section<'_>,
    folder: &Path,
    policies: &[&str],
    mode: Mode,
    has_servers: bool,
) -> Vec<Group> {
    let mut named = 0;
    let groups = top.each("groups", |all, name| {
        named += 1;
        all.check_name(name, name);
        if [SERVERS, MASTER].contains(&name) {
            all.refuse(name, "is a name that Sateen keeps for its own processes");
        }
        all.table(name, |table| group(table, name, folder, policies))
    });
    let groups: Vec<Group> = groups.into_iter().map(|(_, group)| group).collect();
    match named {
        0 if !has_servers => top.refuse(
            "groups",
            "needs at least one group, such as [groups.workers] with a `command`",
        ),
        0..=MAX_GROUPS => check_order(top, &groups, mode),
        _ => top.refuse("groups", format!("can have at most {MAX_GROUPS} entries")),
    }
    groups
}

fn group(table: &mut Section<'_>, name: &str, folder: &Path, policies: &[&str]) -> Group {
    let attached = table.flag("attached").unwrap_or(false);
    if attached {
        for key in OF_LAUNCHES.into_iter().filter(|key| table.has(key)) {
            table.refuse(key, "has no meaning in an attached group, which Sateen does not start");
        }
    } else {
        table.require("command");
    }
    let command = table.texts("command", r#"["python", "train.py"]"#).unwrap_or_default();
    if command.first().is_some_and(String::is_empty) {
        table.refuse("command", "must start with a program");
    }
    let files = table.texts("files", r#"["vocab.tar.gz"]"#).unwrap_or_default();
    let after = table.each("after", |after, other| {
        let completed = after.choice(other, &["ready", "completed"])? == "completed";
        // Every group waits for the servers anyway.
        (completed || other != SERVERS).then_some(if completed {
            Condition::Completed
        } else {
            Condition::Ready
        })
    });
    let default = if attached { Group::attached(name) } else { Group::new(name, command) };
    Group {
        distributed: table.flag("distributed").unwrap_or(default.distributed),
        instances: table.whole("instances", 1..=MAX_INSTANCES).unwrap_or(default.instances),
        trainer: table.flag("trainer").unwrap_or(default.trainer),
        service: table.flag("service").unwrap_or(default.service),
        env: env(table),
        needs: needs(table, policies),
        files: files.iter().map(|file| folder.join(file)).collect(),
        after: after.into_iter().collect(),
        ready: match table.choice("ready", &["started", "connected", "signalled"]) {
            Some("connected") => Readiness::Connected,
            Some("signalled") => Readiness::Signalled,
            _ => default.ready,
        },
        max_restarts: table.whole("max_restarts", 0..=u32::MAX).unwrap_or(default.max_restarts),
        may_fail: table.flag("may_fail").unwrap_or(default.may_fail),
        stop_grace: table.duration("stop_grace").unwrap_or(default.stop_grace),
        ..default
    }
}

pub(super) fn env(table: &mut Section<'_>) -> BTreeMap<String, String> {
    let env = table.each("env", |env, variable| {
        if variable.is_empty() || variable.contains(['=', '\0']) {
            env.refuse(variable, "cannot be the name of a variable");
        }
        env.text(variable)
    });
    env.into_iter().collect()
}

pub(super) fn needs(table: &mut Section<'_>, policies: &[&str]) -> Needs {
    let resources = Resources {
        millicpus: table.cpus("cpus").unwrap_or(0),
        memory: table.bytes("memory").unwrap_or(0),
    };
    let reserved_memory = table.bytes("reserved_memory");
    if reserved_memory.is_some_and(|reserved| reserved >= resources.memory) {
        table.refuse("reserved_memory", "must be less than `memory`, of which it is a part");
    }
    let placement = table.text("placement").unwrap_or_else(|| DEFAULT.into());
    if !policies.contains(&placement.as_str()) {
        let hint = suggest(&placement, policies.iter().copied());
        table.refuse("placement", format!("names no entry of [placements]; {hint}"));
    }
    Needs { resources, reserved_memory: reserved_memory.unwrap_or(0), placement }
}

/// Refuses each `after` dependency that could never be met.
fn check_order(top: &Section<'_>, groups: &[Group], mode: Mode) {
    let by_name: BTreeMap<&str, &Group> = groups.iter().map(|it| (it.name.as_str(), it)).collect();
    // A group's name, with the names of all groups that it waits for, directly or not.
    let reach = |first: &'_ Group| {
        let (mut seen, mut open) = (BTreeSet::from([first.name.clone()]), vec![first.name.clone()]);
        while let Some(name) = open.pop() {
            let earlier = by_name.get(name.as_str()).into_iter().flat_map(|it| it.after.keys());
            open.extend(earlier.filter(|&name| seen.insert(name.clone())).cloned());
        }
        seen
    };
    let reach: BTreeMap<&str, _> = by_name.iter().map(|(&name, it)| (name, reach(it))).collect();

    for group in groups {
        // Trainers in this group, or waiting for it, hold up the steps of all other trainers.
        let holds_steps = mode != Mode::Async
            && groups.iter().any(|it| it.trainer && reach[it.name.as_str()].contains(&group.name));
        for (name, &condition) in &group.after {
            let completes = condition == Condition::Completed;
            let flaw = match by_name.get(name.as_str()) {
                None => format!("is no group; {}", suggest(name, by_name.keys().copied())),
                Some(_) if reach[name.as_str()].contains(&group.name) => {
                    format!("makes `{}` wait for itself", group.name)
                }
                Some(other) if completes && other.service => {
                    "waits for a service to complete, which runs until the job ends".into()
                }
                Some(other) if completes && other.trainer && holds_steps => {
                    "waits for trainers to complete, whose steps need the trainers that it holds back".into()
                }
                Some(_) => continue,
            };
            top.refuse_below(&["groups", &group.name, "after", name], flaw);
        }
    }
}
