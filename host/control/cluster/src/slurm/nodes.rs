//! Slurm's nodes, as placement sees them.

use std::collections::BTreeMap;
use std::{env, io};

use sateen_model::{Node, Offer, Resources};
use sateen_spec::{Job, MASTER, SlurmRequest};

use super::queue::{Entry, LEAST_AGE, Listing, Queue, command, output};

/// Each field ends with `|`, and is as wide as it needs to be.
const FIELDS: &str = "--Format=NodeList:|,Partition:|,StateLong:|,CPUsState:|,Memory:|,AllocMem:|,Features:|,Gres:|,GresUsed:|";
/// The prefix of the labels for a node's features. Their value is "yes".
const FEATURE: &str = "feature.slurm/";
const PARTITIONS: &str = "partitions.slurm";

#[derive(Default)]
struct SlurmNode {
    /// The default partition's name ends with `*`.
    partitions: Vec<String>,
    state: String,
    idle: Resources,
    memory: u64,
    features: Vec<String>,
    idle_gpus: u64,
}

/// The nodes that the job can use, each with the room that other jobs leave it.
pub(super) async fn offers(queue: &Queue, job: &Job) -> io::Result<Vec<Offer>> {
    let listing = queue.try_listing(LEAST_AGE).await?;
    let mut list = command("sinfo");
    list.args(["--noheader", "--Node", "--all", FIELDS]);
    list.args(listing.allocation.iter().map(|it| format!("--nodes={}", it.nodes)));
    let nodes = parse(&output(&mut list).await?);
    let shares = match &listing.allocation {
        Some(allocation) => Some(shares_of(allocation).await?),
        None => None,
    };
    let requests =
        job.slurm.iter().flat_map(|it| &it.requests).filter(|(group, _)| *group != MASTER);
    let offer = |(name, node): (String, SlurmNode)| {
        let (room, bars) = match &shares {
            Some(shares) => (shares.get(&name).copied().unwrap_or_default(), BTreeMap::new()),
            None => {
                let bar = |(group, it): (&String, _)| Some((group.clone(), node.bars(it)?));
                (
                    node.room_with(own_on(&name, &listing, job)),
                    requests.clone().filter_map(bar).collect(),
                )
            }
        };
        let partitions = Vec::from_iter(node.partitions.iter().map(|it| it.trim_end_matches('*')));
        let features = node.features.iter().map(|it| (format!("{FEATURE}{it}"), "yes".to_owned()));
        let labels = features.chain([(PARTITIONS.into(), partitions.join(","))]).collect();
        // A cluster that does not hand out memory shows none.
        let memory = Some(room.memory)
            .filter(|&bytes| bytes > 0 || (shares.is_none() && node.memory > 1 << 20));
        Offer {
            node: Node {
                name,
                rack: "default".into(),
                labels,
                millicpus: Some(room.millicpus),
                memory,
            },
            bars,
        }
    };
    Ok(nodes.into_iter().map(offer).collect())
}

/// What the job's own containers have of a node. The planner books that itself.
fn own_on(node: &str, listing: &Listing, job: &Job) -> Resources {
    let memory =
        BTreeMap::from_iter(job.all_groups().map(|it| (it.name, it.needs.resources.memory)));
    let mut own = Resources::default();
    for (which, entry) in listing.unended().filter(|(_, entry)| entry.nodes == node) {
        if let Some(memory) = memory.get(&which.id.group) {
            own.millicpus += entry.cpus * 1000;
            own.memory += memory;
        }
    }
    own
}

/// What an allocation has of each of its nodes.
async fn shares_of(allocation: &Entry) -> io::Result<BTreeMap<String, Resources>> {
    let details =
        output(command("scontrol").args(["--details", "show", "job", &allocation.id])).await?;
    let mut shares = BTreeMap::new();
    // Such as `Nodes=n[1-2] CPU_IDs=0-1,4 Mem=1024 GRES=`.
    for line in details.lines().map(str::trim_start).filter(|line| line.starts_with("Nodes=")) {
        let fields =
            BTreeMap::from_iter(line.split_whitespace().filter_map(|it| it.split_once('=')));
        let field = |name: &str| fields.get(name).copied().unwrap_or_default();
        let count = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            (number(last) + 1).saturating_sub(number(first))
        };
        let cpus: u64 = field("CPU_IDs").split(',').map(count).sum();
        let share = Resources { millicpus: cpus * 1000, memory: number(field("Mem")) << 20 };
        let names = output(command("scontrol").args(["show", "hostnames", field("Nodes")])).await?;
        shares.extend(names.lines().map(|name| (name.to_owned(), share)));
    }
    Ok(shares)
}

fn number(text: &str) -> u64 {
    text.parse::<u32>().map_or(0, u64::from)
}

/// The GPUs in a list such as `gpu:a100:2(IDX:0,3),gpu:1`.
fn gpus(resources: &str) -> u64 {
    let without_notes = String::from_iter(resources.split(['(', ')']).step_by(2));
    let of_gpus = without_notes.split(',').filter(|it| it.starts_with("gpu:"));
    of_gpus.filter_map(|it| it.rsplit(':').next()).map(number).sum()
}

/// Reads `sinfo`'s lines, of which a node has one for each of its partitions.
fn parse(lines: &str) -> BTreeMap<String, SlurmNode> {
    let mut nodes = BTreeMap::<String, SlurmNode>::new();
    for line in lines.lines() {
        let [name, partition, state, cpus, memory, taken, features, has, used, ..] =
            Vec::from_iter(line.split('|').map(str::trim))[..]
        else {
            continue;
        };
        let node = nodes.entry(name.into()).or_default();
        node.partitions.push(partition.into());
        (node.state, node.memory) = (state.into(), number(memory) << 20);
        // The CPUs are given as allocated/idle/other/total.
        node.idle.millicpus = cpus.split('/').nth(1).map_or(0, number) * 1000;
        node.idle.memory = node.memory.saturating_sub(number(taken) << 20);
        node.features = features.split(',').filter(|it| *it != "(null)").map(Into::into).collect();
        node.idle_gpus = gpus(has).saturating_sub(gpus(used));
    }
    nodes
}

impl SlurmNode {
    fn room_with(&self, own: Resources) -> Resources {
        Resources {
            millicpus: self.idle.millicpus + own.millicpus,
            memory: self.idle.memory + own.memory,
        }
    }

    /// Why Slurm would surely not start such a task here now.
    fn bars(&self, request: &SlurmRequest) -> Option<String> {
        let partition = request.partition.clone().or_else(|| env::var("SBATCH_PARTITION").ok());
        let is_wanted = |own: &String| match &partition {
            Some(wanted) => wanted.split(',').any(|it| it == own.trim_end_matches('*')),
            None => own.ends_with('*'),
        };
        // A state can have a mark at its end, such as `*` for a node that does not answer.
        if !["idle", "mixed", "allocated", "completing", "planned"]
            .contains(&self.state.trim_end_matches(['+', '-', '~', '#', '%']))
        {
            Some(format!("it is {}", self.state))
        } else if !self.partitions.iter().any(is_wanted) {
            Some("it is in another partition".into())
        } else {
            (self.idle_gpus < request.gpus.into())
                .then(|| format!("it has {} idle GPUs", self.idle_gpus))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The testbed has no GPUs.
    #[test]
    fn a_node_bars_other_partitions_and_more_gpus_than_are_idle() {
        let nodes = parse(
            "g1|main*|mixed|2/6/0/8|8000|1000|a100,ib|gpu:a100:4(S:0-1),mps:400|gpu:a100:3(IDX:0,2-3)|
            g1|long|mixed|2/6/0/8|8000|1000|a100,ib|gpu:a100:4(S:0-1),mps:400|gpu:a100:3(IDX:0,2-3)|
            c1|long|down*|0/0/8/8|8000|0|(null)|(null)|(null)|",
        );
        let bars = |node: &str, partition: Option<&str>, gpus| {
            nodes[node].bars(&SlurmRequest {
                partition: partition.map(Into::into),
                gpus,
                ..Default::default()
            })
        };
        assert_eq!(nodes["g1"].idle, Resources { millicpus: 6000, memory: 7000 << 20 });
        assert_eq!([bars("g1", None, 1), bars("g1", Some("short,long"), 0)], [None, None]);
        assert_eq!(bars("g1", None, 2).unwrap(), "it has 1 idle GPUs");
        assert_eq!(bars("g1", Some("short"), 0).unwrap(), "it is in another partition");
        assert_eq!(bars("c1", Some("long"), 0).unwrap(), "it is down*");
    }
}
