//! The command and the environment with which a container is launched.

use sateen_cluster::Launch;
use sateen_model::LaunchId;
use sateen_spec::{SERVERS, var};

use super::Executor;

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
}
