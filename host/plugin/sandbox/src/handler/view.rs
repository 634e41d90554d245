//! What a handler can see of its job, and ask of it.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::{GroupView, Message, Plugins, Role, Setting};
use wasmtime::Result;
use wasmtime::component::{ComponentType, LinkerInstance, Lower, Resource};

use super::Shortage;
use crate::fault::Violation;
use crate::guest::{Host, one_line};
use crate::linked::{Kind, Methods, millis};

/// The most actions that a handler can ask for in one call.
const MAX_ACTS: usize = 64;
/// The limit on the names and values of a swap, which the master stores until it is done.
const MAX_SWAP_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default)]
pub struct View {
    pub name: String,
    pub now: Duration,
    pub step: u64,
    pub metrics: BTreeMap<String, Option<f64>>,
    pub groups: Vec<GroupView>,
    pub shortages: Vec<Shortage>,
    pub plugins: Plugins,
    /// The servers that are running.
    pub servers: Vec<ServerView>,
    /// False while servers are starting, shards are moving or a shard is short of copies.
    pub servers_settled: bool,
    pub tables: Vec<TableView>,
    pub trainers: Vec<TrainerView>,
    pub followers: Vec<FollowerView>,
    /// Its kind and its sentence.
    pub bottleneck: Option<(String, String)>,
}

// These three mirror records of `wit/handler`, which describes them.

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct TableView {
    pub name: String,
    pub rows: u64,
    pub bytes: u64,
    pub growth: f64,
    pub admitted: u64,
    pub evicted: u64,
    pub missing: Option<f64>,
    pub optimizer: String,
}

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct TrainerView {
    pub group: String,
    pub instance: u32,
    pub compute: f64,
    pub pulls: f64,
    pub pushes: f64,
    pub others: f64,
    pub speed: f64,
}

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct FollowerView {
    pub name: String,
    pub step: u64,
    pub age: u64,
}

/// A mirror of `server` in `wit/handler`, so it can gain no field.
#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct ServerView {
    pub instance: u32,
    /// The number of shard copies that the server holds.
    pub shards: u32,
    /// Bytes of rows, slots and staged pushes.
    #[component(name = "memory-used")]
    pub memory_used: u64,
    /// The bytes beyond which the server refuses new rows.
    #[component(name = "memory-limit")]
    pub memory_limit: u64,
    /// The share of recent time, from 0 to 1, in which the server could not have taken more work.
    pub load: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Act {
    Abort(String),
    CheckAgain(Duration),
    Scale { group: String, instances: u32 },
    Restart { group: String, instance: Option<u32> },
    Send { group: Option<String>, message: Message },
    Swap { name: String, plugin: String, params: Vec<(String, String)>, step: Option<u64> },
    Checkpoint,
}

/// One call's view, and the actions that it has asked for so far.
#[derive(Default)]
pub(crate) struct Call {
    pub(super) view: View,
    pub(super) acts: Vec<Act>,
}

impl Call {
    fn group(&self, name: &str) -> Result<&GroupView, Violation> {
        let unknown = || Violation(format!("named `{}`, which is no group", one_line(name)));
        self.view.groups.iter().find(|group| group.name == name).ok_or_else(unknown)
    }

    fn check(&self, act: &Act) -> Result<(), Violation> {
        let flaw = match act {
            _ if self.acts.len() >= MAX_ACTS => Some(format!("asked for over {MAX_ACTS} actions")),
            Act::Abort(_) | Act::CheckAgain(_) => None,
            Act::Scale { group, instances } => {
                let most = self.group(group)?.most;
                (*instances > most).then(|| format!("cannot scale `{group}` beyond {most}"))
            }
            Act::Restart { group, instance } => {
                let GroupView { expected, .. } = self.group(group)?;

                let unknown = instance.filter(|instance| instance >= expected);
                unknown.map(|instance| format!("named {group}/{instance}, which is no instance"))
            }
            Act::Send { group: Some(group), .. } if !self.group(group)?.takes_messages => {
                Some(format!("cannot send a message to `{group}`"))
            }
            Act::Swap { name, .. } if self.view.plugins.called(name).is_empty() => {
                Some(format!("named `{}`, which is no plugin's use", one_line(name)))
            }
            Act::Swap { step: Some(_), .. } | Act::Checkpoint
                if self.view.plugins.optimizers.is_empty() =>
            {
                Some("needs servers for that, and the job has none".into())
            }
            Act::Swap { plugin, params, .. } => {
                let bytes: usize =
                    params.iter().map(|(key, value)| 1 + key.len() + value.len()).sum();
                (plugin.len() + bytes > MAX_SWAP_BYTES)
                    .then(|| format!("asked for a swap of over {MAX_SWAP_BYTES} bytes"))
            }
            Act::Checkpoint => None,
            Act::Send { message, .. } => {
                message.check().err().map(|refusal| format!("broke a limit: {refusal}"))
            }
        };
        flaw.map_or(Ok(()), |flaw| Err(Violation(flaw)))
    }

    fn ask(&mut self, act: Act) -> Result<()> {
        self.check(&act)?;
        self.acts.push(act);
        Ok(())
    }
}

type Job = Resource<Call>;
type Values = Vec<(String, String)>;

impl Kind for Call {
    const ROLE: Role = Role::Handler;
    const CALL: &str = "handle";

    fn link(imports: &mut LinkerInstance<'_, Host<Self>>) -> Result<()> {
        let mut job = Methods::of(imports, "job")?;
        job.getter("name", |call| call.view.name.clone())?;
        job.getter("now", |call| millis(call.view.now))?;
        job.getter("step", |call| call.view.step)?;
        job.getter("shortages", |call| call.view.shortages.clone())?;
        job.getter("servers", |call| call.view.servers.clone())?;
        job.getter("servers-settled", |call| call.view.servers_settled)?;
        job.getter("tables", |call| call.view.tables.clone())?;
        job.getter("trainers", |call| call.view.trainers.clone())?;
        job.getter("followers", |call| call.view.followers.clone())?;
        job.getter("bottleneck", |call| call.view.bottleneck.clone())?;
        job.getter("groups", |call| {
            Vec::from_iter(call.view.groups.iter().map(|it| it.name.clone()))
        })?;
        job.define("metric", |call, (_, name): (Job, String)| {
            Ok((call.view.metrics.get(&name).copied().flatten(),))
        })?;
        job.define("plugin-number", |call, (_, name, parameter): (Job, String, String)| {
            let plugins = &call.view.plugins;
            let number = |(role, name): (Role, String)| match plugins.of(role)[&name]
                .params
                .get(&parameter)?
            {
                Setting::Number(number) => Some(*number),
                Setting::Integer(whole) => Some(*whole as f64),
                _ => None,
            };
            Ok((plugins.called(&name).into_iter().find_map(number),))
        })?;
        job.define("expected", |call, (_, group): (Job, String)| {
            Ok((call.group(&group)?.expected,))
        })?;
        job.define("actual", |call, (_, group): (Job, String)| Ok((call.group(&group)?.actual,)))?;
        job.define("most", |call, (_, group): (Job, String)| {
            Ok((Some(call.group(&group)?.most),))
        })?;

        job.define("abort", |call, (_, why): (Job, String)| call.ask(Act::Abort(one_line(&why))))?;
        job.define("check-again", |call, (_, after): (Job, u64)| {
            call.ask(Act::CheckAgain(Duration::from_millis(after)))
        })?;
        job.define("scale", |call, (_, group, instances): (Job, _, _)| {
            call.ask(Act::Scale { group, instances })
        })?;
        job.define("restart", |call, (_, group, instance): (Job, _, _)| {
            call.ask(Act::Restart { group, instance })
        })?;
        job.define("swap", |call, (_, name, plugin, params, step): (Job, _, String, _, _)| {
            call.ask(Act::Swap { name, plugin: one_line(&plugin), params, step })
        })?;
        job.define("checkpoint", |call, _: (Job,)| call.ask(Act::Checkpoint))?;
        job.define("send", |call, (_, group, name, values): (Job, _, _, Values)| {
            let message = Message { name, values: values.into_iter().collect() };
            call.ask(Act::Send { group, message })
        })
    }
}
