//! The agent, which is the first process of every pod. It gives one container what it would have on
//! the user's machine: the job's folder, and a shim.
//!
//! The master calls its containers' agents, and the user's commands call the master's agent. So no
//! two machines need to share a file.

mod calls;
mod files;
mod link;
mod service;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use sateen_credentials::Secrets;
use sateen_job_folder::JobDir;
use sateen_machine::{at_path, own_binary, remove_folder};
use sateen_model::{ContainerId, LaunchId};
use sateen_spec::{MASTER, is_name};
use sateen_wire::{Listener, serve_pod};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::layout;
use crate::local::masters::{MasterSlot, master_launch};
use crate::{Cluster, Signal};
pub(crate) use calls::AgentStatus;
pub(crate) use calls::{Call, Output};
pub(crate) use link::AgentLink;
use service::{Agent, Connection};

/// The subcommand that must call [`run_pod`]. Its arguments are the job's name and the container.
pub const POD_COMMAND: &str = "pod";
pub(crate) const PORT: u16 = 7400;

/// How long a deleted pod lingers, so that the master can fetch its last log lines.
const LAST_CALL: Duration = Duration::from_secs(2);
/// The time between checks for the job file, while `sateen run` is still sending the job.
const JOB_POLL: Duration = Duration::from_millis(20);
/// The pause before another master is started, after the shim has given up on one.
const MASTER_PAUSE: Duration = Duration::from_secs(10);

/// Runs the agent, and returns when the pod should end.
pub fn run_pod(dir: &JobDir, id: ContainerId) -> io::Result<()> {
    let is_master = id.group == MASTER;
    let _alone = furnish(dir, is_master)?;
    sateen_wire::block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let credentials = if is_master { dir.master_credentials()? } else { dir.credentials()? };
        let agent = Rc::new(Agent::new(dir, id)?);
        let shared = agent.clone();
        spawn_local(serve_pod(Listener::bind_port(credentials, PORT)?, move || {
            Connection::new(shared.clone())
        }));
        spawn_local(agent.clone().echo());
        if is_master {
            tokio::select! {
                Err(error) = keep_master(&agent) => return Err(error),
                _ = terminate.recv() => {}
            }
            // SIGTERM would make the master stop the job, which should go on in the next pod.
            let last = agent.local.latest(&agent.id);
            agent.local.signal(&last, Signal::Kill);
            agent.local.wait(&last).await;
        } else {
            terminate.recv().await;
            if agent.evict().await {
                sleep(LAST_CALL).await;
            }
        }
        Ok(())
    })?
}

/// Sets up and locks the job's folder. Secrets stay off the volume, and are only linked to.
fn furnish(dir: &JobDir, is_master: bool) -> io::Result<File> {
    for folder in [dir.bin(), dir.plugins()] {
        fs::create_dir_all(&folder).map_err(at_path(&folder))?;
    }
    // A master's pod that was deleted by force can still be running.
    let lock = dir.lock()?;

    let mut private = DirBuilder::new();
    private.recursive(true).mode(0o700).create(layout::COMPILED)?;
    let credentials = Path::new(layout::CREDENTIALS);
    for (link, target) in [
        (dir.bin().join("sateen"), own_binary()?.into()),
        (dir.token_file(), credentials.join(layout::TOKEN)),
        (dir.certificates(), credentials.to_owned()),
        (dir.master_token_file(), Path::new(layout::MASTER_TOKEN).join(layout::TOKEN)),
        (dir.staging(), layout::MEMORY.into()),
        (dir.cache(), layout::COMPILED.into()),
    ] {
        // Usually there is no old link. If one cannot be removed, `symlink` fails and says why.
        let _ = fs::remove_file(&link);
        symlink(target, &link).map_err(at_path(&link))?;
    }
    // If only this process has restarted, the folder has secrets already, newer than those mounted.
    if !dir.secrets().hidden_file().exists() {
        dir.secrets().create()?;
        for file in fs::read_dir(layout::SECRETS).into_iter().flatten().flatten() {
            if let Some(name) = file.file_name().to_str().filter(|name| is_name(name)) {
                dir.secrets().set(name, &Secrets::read_file(&file.path())?)?;
            }
        }
    }
    if is_master {
        // Removes what earlier runs left on the volume, if they were deleted from outside Sateen.
        let runs = fs::read_dir(dir.home().join("..")).into_iter().flatten().flatten();
        runs.filter(|it| Some(&*it.file_name()) != dir.home().file_name())
            .for_each(|it| _ = remove_folder(&it.path()));
    }
    Ok(lock)
}

/// Starts a master once the job has arrived, and restarts it until a master has ended the job.
async fn keep_master(agent: &Agent) -> io::Result<()> {
    while !agent.dir.job_file().exists() {
        sleep(JOB_POLL).await;
    }
    let launch = master_launch(&agent.dir, &agent.dir.stored_job()?.job, MasterSlot::default());
    // The job's own folder is unpacked, since handlers can name plugins in it.
    files::unpack(&layout::folder_archive(&agent.dir), Path::new(layout::FOLDER)).await?;
    loop {
        let next = agent.local.latest(&agent.id).launch + 1;
        let which = LaunchId { id: agent.id.clone(), launch: next };
        let exit = agent.local.run(&which, "", &launch, &|_| ()).await;
        let is_over = exit.is_success();
        agent.exit.send_replace(Some(exit));
        if is_over {
            return Ok(());
        }
        sleep(MASTER_PAUSE).await;
    }
}
