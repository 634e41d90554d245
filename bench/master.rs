//! How soon the master restarts, launches and places containers, and is replaced itself.

use std::path::Path;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use sateen_journal::JournalReader;
use sateen_model::placement::{Candidate, Request};
use sateen_model::{ContainerId, Node, Resources, Setting};
use sateen_sandbox::{Plugin, Sandbox, Settings};
use serde_json::Value;

use crate::job::{NAME, Running};
use crate::timing::{SEED, Spread, seconds};

const CRASHES: usize = 21;
const CONTAINERS: usize = 200;
const NODES: usize = 1000;

/// A job's `container-launched` events, each of which comes once its program has been executed.
struct Launches(JournalReader);

impl Launches {
    fn of(job: &Running) -> Result<Self> {
        Ok(Self(JournalReader::new(&job.dir()?.events())))
    }

    /// Waits for the next, and returns its process.
    fn next(&mut self) -> Result<Pid> {
        let start = Instant::now();
        loop {
            match self.0.read::<Value>() {
                Some(event) if event["kind"] == "container-launched" => {
                    return event["pid"]
                        .as_i64()
                        .and_then(|pid| Pid::from_raw(pid as i32))
                        .context("no pid");
                }
                Some(_) => {}
                None => sleep(Duration::from_millis(1)),
            }
            ensure!(start.elapsed() < Duration::from_secs(60), "no container was launched");
        }
    }
}

fn sleepers(sateen: &Path, instances: usize) -> Result<(Running, Launches, Vec<Pid>)> {
    let job = Running::start(
        sateen,
        &format!("groups.g = {{ command = ['sleep', '600'], instances = {instances} }}"),
    )?;
    let mut launches = Launches::of(&job)?;
    let pids = (0..instances).map(|_| launches.next()).collect::<Result<_>>()?;
    Ok((job, launches, pids))
}

fn show(what: &str, samples: Vec<f64>) {
    let Spread { median, least, most } = Spread::of(samples);
    let [median, least, most] = [median, least, most].map(|seconds| seconds * 1e3);
    println!("{what}: {median:.2} ms ({least:.2} to {most:.2})");
}

pub(crate) fn restart(sateen: &Path) -> Result<()> {
    let (_job, mut launches, pids) = sleepers(sateen, CRASHES)?;
    let crash = |pid| {
        seconds(|| {
            kill_process(pid, Signal::KILL)?;
            launches.next().map(drop)
        })
    };
    show("From SIGKILL to running again", pids.into_iter().map(crash).collect::<Result<_>>()?);
    Ok(())
}

pub(crate) fn launch(sateen: &Path) -> Result<()> {
    let launch = |_| {
        let start = Instant::now();
        let (job, ..) = sleepers(sateen, CONTAINERS)?;
        let took = start.elapsed().as_secs_f64();
        let status = job.status()?;
        let instances = status["groups"]["g"]["instances"].as_array().into_iter().flatten();
        ensure!(
            instances.filter(|it| it["memory_bytes"].is_u64()).count() == CONTAINERS,
            "not all run"
        );
        Ok(took)
    };
    show(
        &format!("From `sateen run` to {CONTAINERS} containers"),
        (0..5).map(launch).collect::<Result<_>>()?,
    );
    Ok(())
}

pub(crate) fn takeover(sateen: &Path) -> Result<()> {
    let file = format!(
        "servers.instances = 2
        groups.idle = {{ command = ['sleep', '600'], instances = {CONTAINERS} }}
        [groups.workers]
        command = ['sateen', 'train', '--synthetic', '1000000', '--epochs', '100000']
        instances = 2
        trainer = true"
    );
    let job = Running::start(sateen, &file)?;
    let mut launches = Launches::of(&job)?;
    (0..CONTAINERS + 4).try_for_each(|_| launches.next().map(drop))?;
    let crash = |_| {
        // A shim lets a master that dies within 100 ms rest for the remainder.
        sleep(Duration::from_millis(300));
        let pid = job.status()?["master"]["pid"].as_i64().and_then(|pid| Pid::from_raw(pid as i32));
        seconds(|| {
            kill_process(pid.context("no master")?, Signal::KILL)?;
            job.sateen(&["log-level", NAME, "idle", "debug"]).map(drop)
        })
    };
    let samples = (0..CRASHES).map(crash).collect::<Result<_>>()?;
    let status = job.status()?;
    ensure!(status["master"]["epoch"] == CRASHES + 1 && status["step"] != 0, "{status}");
    show("From a master's SIGKILL to a command's answer", samples);
    Ok(())
}

/// Partly filled nodes in racks of 40, all of which have room.
fn request() -> Request {
    let mut random = fastrand::Rng::with_seed(SEED);
    let candidate = |number: usize| Candidate {
        node: Arc::new(Node {
            name: format!("node-{number:04}"),
            rack: format!("rack-{:02}", number / 40),
            labels: [("disk".into(), if random.bool() { "ssd" } else { "hdd" }.into())].into(),
            millicpus: Some(64_000),
            memory: Some(256 << 30),
        }),
        used: Resources { millicpus: random.u64(..60_000), memory: random.u64(..200 << 30) },
        occupants: Arc::new((0..8).map(|instance| ContainerId::new("other", instance)).collect()),
        node_peers: random.u32(..2),
        rack_peers: 20,
    };
    let asks = Resources { millicpus: 2000, memory: 4 << 30 };
    Request { asks, nodes: (0..NODES).map(candidate).collect(), ..Request::default() }
}

pub(crate) fn place(sateen: &Path) -> Result<()> {
    let texts = |text: &str| Setting::Texts(vec![text.into()]);
    let labels = Setting::Table([("disk".into(), "ssd".into())].into());
    let prefer = [("hosts", texts("node-0007")), ("racks", texts("rack-03")), ("labels", labels)];
    let prefer = Settings::from(prefer.map(|(name, value)| (name.to_owned(), value)));
    let (sandbox, request) = (Sandbox::new(sateen)?, request());
    for (name, settings) in
        [("pack", Settings::new()), ("spread", Settings::new()), ("prefer", prefer)]
    {
        let plugin = Plugin::bundled(name).context("not bundled")?;
        let mut policy = sandbox.load_placement(&plugin)?.configure(&settings)?;
        let choose = |_| {
            seconds(|| {
                let verdicts = policy.place(request.clone())?.verdicts;
                verdicts
                    .into_iter()
                    .flatten()
                    .reduce(f64::max)
                    .map(drop)
                    .context("it chose no node")
            })
        };
        show(
            &format!("`{name}` among {NODES} nodes"),
            (0..1001).map(choose).collect::<Result<_>>()?,
        );
    }
    Ok(())
}
