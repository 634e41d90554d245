//! Servers that share the memory of a node or of a machine.

use sateen_client::Table;

use crate::data::memory::fill;
use crate::data::tables::{count, options, zeros};
use crate::harness::{IDLE, Running, SGD, Site, eventually, until};

const MIB: u64 = 1 << 20;
/// Of a row, which then takes 4 KiB.
const DIM: usize = 1024;

fn total(job: &Running<'_>, field: &str) -> u64 {
    job.shards(field).iter().sum()
}

fn resident(job: &Running<'_>) -> u64 {
    let all = job.column("servers", "memory_bytes");
    all.as_array().unwrap().iter().filter_map(|it| it.as_u64()).sum()
}

/// In bytes.
fn machine() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram as u64 * u64::from(machine.mem_unit)
}

#[test]
fn servers_without_memory_divide_their_machine_however_many_they_are() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let alone = total(&job, "limit_bytes");
    assert!(alone > 0 && alone < machine() / 8 * 7, "{alone}");
    for servers in [4, 2] {
        site.sateen(&format!("scale job servers={servers}")).succeeds();
        let limits = job.shards("limit_bytes");
        assert_eq!(limits, vec![limits[0]; servers]);
        assert!((alone / 2..=alone).contains(&limits.iter().sum()), "{limits:?} of {alone}");
    }
}

#[test]
fn named_nodes_that_add_up_to_more_than_the_machine_still_share_it() {
    let site = Site::new();
    let nodes = "cluster.nodes = [{ name = 'a', memory = '900TiB' }, { name = 'b' }, \
        { name = 'c', memory = '256MiB' }]\nplacements.default.plugin = 'spread'";
    let job = site.start(3, 1, &[SGD, nodes]);
    let (limits, nodes) = (job.shards("limit_bytes"), job.column("servers", "node"));
    let small = nodes.as_array().unwrap().iter().position(|it| it == "c").unwrap();
    assert!((32 * MIB..=192 * MIB).contains(&limits[small]), "{limits:?}");
    assert!(limits.iter().sum::<u64>() < machine(), "{limits:?}");
    job.complete();

    let nodes = "cluster.nodes = [{ name = 'a' }]\nservers.memory = '900TiB'";
    assert!(total(&site.start(3, 1, &[SGD, nodes]), "limit_bytes") < machine());
}

#[test]
fn servers_leave_room_for_the_groups_beside_them_and_for_those_to_come() {
    let others = format!(
        "cluster.nodes = [{{ name = 'a', memory = '2GiB' }}]
        groups.db = {{ {IDLE}, service = true, memory = '256MiB' }}
        groups.test = {{ {IDLE}, memory = '1GiB', after.workers = 'completed' }}"
    );
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, &others]);
    let before = total(&job, "limit_bytes");
    assert!((256 * MIB..512 * MIB).contains(&before), "{before}");
    site.sateen("scale job db=6").succeeds();
    assert!(total(&job, "limit_bytes") <= 256 * MIB);
}

#[test]
fn four_servers_are_refused_before_they_outgrow_their_node() {
    let site = Site::new();
    let job = site.start(4, 1, &[SGD, "cluster.nodes = [{ name = 'a', memory = '640MiB' }]"]);
    let trainer = job.trainer(0);
    let table = zeros(&trainer, "t", DIM, options());
    let rows = fill(&trainer, &table, &Vec::from_iter(0..160_000), 500) as u64;
    assert!(rows * 4096 > total(&job, "limit_bytes") / 2, "{rows}");
    assert!(resident(&job) < 320 * MIB, "{}", resident(&job));
}

fn holds_ones(table: &Table, ids: &[u64]) -> bool {
    ids.chunks(2000).all(|ids| table.pull(ids).unwrap().iter().all(|&it| it == 1.0))
}

/// The node has no room for a second copy of the model, so the old copies must go as they move.
#[test]
fn well_filled_servers_can_be_restarted_and_scaled_within_their_node() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, "cluster.nodes = [{ name = 'a', memory = '512MiB' }]"]);
    let (trainer, limit) = (job.trainer(0), total(&job, "limit_bytes"));
    let table = zeros(&trainer, "t", DIM, options());
    let ids = Vec::from_iter(0..limit * 7 / 10 / 4096);
    ids.chunks(500).for_each(|ids| count(&trainer, &table, ids).unwrap());
    until("the report", || total(&job, "used_bytes") > limit * 7 / 10);

    for command in ["restart job servers", "scale job servers=3", "scale job servers=1"] {
        let mut command = site.spawn(command);
        let status = eventually("the command", || {
            let servers = job.status()["groups"]["servers"]["instances"].clone();
            let of = |it: &serde_json::Value| it["shards"]["limit_bytes"].as_u64();
            let limits: u64 = servers.as_array().unwrap().iter().filter_map(of).sum();
            assert!(limits <= 224 * MIB && resident(&job) <= 256 * MIB, "{servers}");
            // Training goes on, with a new row in each step.
            count(&trainer, &table, &[u64::MAX - trainer.current_step().unwrap()]).unwrap();
            command.try_wait().unwrap()
        });
        assert!(status.success(), "{:?}", command.wait_with_output());
        assert!(holds_ones(&table, &ids));
    }
    assert_eq!(job.shards("limit_bytes"), [limit]);
}

#[test]
fn a_shard_that_its_node_cannot_hold_twice_is_not_moved() {
    let site = Site::new();
    let node = "cluster.nodes = [{ name = 'a', memory = '512MiB' }]\nservers.shards = 1";
    let job = site.start(1, 1, &[SGD, node]);
    let (trainer, limit) = (job.trainer(0), total(&job, "limit_bytes"));
    let (table, ids) =
        (zeros(&trainer, "t", DIM, options()), Vec::from_iter(0..limit * 3 / 4 / 4096));
    ids.chunks(500).for_each(|ids| count(&trainer, &table, ids).unwrap());
    until("the report", || total(&job, "used_bytes") > limit * 3 / 4);
    site.sateen("restart job servers").exits(1, "has too little memory");
    assert!(holds_ones(&table, &ids));
}
