//! The command and the environment with which a container is launched.

use std::net::Ipv4Addr;
use std::ops::Range;

use sateen_cluster::Launch;
use sateen_model::{ContainerId, LaunchId, mix};
use sateen_spec::{SERVERS, var};

use super::Executor;

/// The ports on which ranks meet. They are below those that Linux gives to outgoing connections.
const MEETING_PORTS: Range<u64> = 20_000..29_000;

impl Executor {
    pub(super) fn launch(
        &self,
        LaunchId { id, launch }: &LaunchId,
        node: String,
        instances: u32,
    ) -> Launch {
        let (dir, job, group) = (&self.core.dir, &self.core.stored.job, &self.groups[&id.group]);
        let (files, secrets, asks) =
            (dir.container_files(id), dir.secrets(), group.needs.resources);
        let own = [
            (var::HOME, Some(dir.home().to_string_lossy().into())),
            (var::JOB, Some(job.name.clone())),
            (var::GROUP, Some(id.group.clone())),
            (var::INSTANCE, Some(id.instance.to_string())),
            (var::INSTANCES, Some(instances.to_string())),
            (var::NODE, Some(node)),
            (var::FILES, Some(files.1.to_string_lossy().into())),
            (var::SECRETS, Some(secrets.folder().to_string_lossy().into())),
            (var::LOG, Some(self.core.state.borrow().levels.of(&id.group).to_string())),
            (var::CPUS, (asks.millicpus > 0).then(|| asks.cpus().to_string())),
            (var::MEMORY, group.needs.usable_memory().map(|bytes| bytes.to_string())),
        ];
        let mut env = job.env.clone();
        env.extend(group.env.clone());
        if group.distributed {
            env.extend(self.rank(id, instances).map(|(name, value)| (name.into(), value)));
        }
        let mut unset = Vec::new();
        for (name, value) in own {
            match value {
                Some(value) => _ = env.insert(name.into(), value),
                None => {
                    env.remove(name);
                    unset.push(name.into());
                }
            }
        }
        let mut command = group.command.clone();
        command.extend((id.group == SERVERS).then(|| launch.to_string()));
        Launch {
            command,
            folder: job.folder.clone(),
            env,
            unset,
            bin: dir.bin(),
            spare_daemons: false,
            revive: None,
            memory_limit: (asks.memory > 0).then_some(asks.memory),
            files: Some(files),
            logs: job.logs,
            hidden: secrets.hidden_file().to_owned(),
        }
    }

    /// The variables that `torchrun` would give a rank.
    fn rank(&self, id: &ContainerId, ranks: u32) -> [(&'static str, String); 7] {
        let (core, rank) = (&self.core, id.instance);
        let first = core.planner.borrow().first_rank(&id.group);
        // Each start of the group has another port, which any master derives alike.
        let draw = mix(core.stored.terms().run_id ^ first.launch);
        let port = MEETING_PORTS.start + draw % (MEETING_PORTS.end - MEETING_PORTS.start);
        let host = core.cluster.host_of(&first).filter(|_| rank > 0);
        // In a cluster, each container has devices of its own, as if it were alone on its machine.
        let (machine, local_rank, local_ranks) =
            if core.stored.job.is_local() { (0, rank, ranks) } else { (rank, 0, 1) };
        [
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", ranks.to_string()),
            ("LOCAL_RANK", local_rank.to_string()),
            ("LOCAL_WORLD_SIZE", local_ranks.to_string()),
            ("GROUP_RANK", machine.to_string()),
            ("MASTER_ADDR", host.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string()),
            ("MASTER_PORT", port.to_string()),
        ]
    }
}
