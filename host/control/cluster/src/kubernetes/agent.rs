//! The agent, which is the first process of every pod. It gives one container what it would have on the user's machine: the
//! job's folder, and a shim.
//!
//! The master drives those of its containers, and the user's commands drive that of the master. So no
//! two machines need share a file.

mod calls;
mod files;
mod link;
mod service;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use sateen_credentials::Secrets;
use sateen_job_folder::JobDir;
use sateen_machine::{at_path, remove_folder};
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

/// The subcommand under which the binary must call [`run_pod`], with the job's name and the container.
pub const POD_COMMAND: &str = "pod";
pub(crate) const PORT: u16 = 7400;

/// For the master to fetch the last lines of a pod that is being deleted.
const LAST_CALL: Duration = Duration::from_secs(2);
/// Between two looks for the job, while a command is still sending it.
const JOB_POLL: Duration = Duration::from_millis(20);
/// After the shim has given up on a master.
const MASTER_PAUSE: Duration = Duration::from_secs(10);

/// Returns when the pod should end.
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
            // SIGTERM would have it stop the job, which should go on under the next pod.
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

/// Makes the job's folder. What is secret stays off the volume, and is only linked to.
fn furnish(dir: &JobDir, is_master: bool) -> io::Result<File> {
    for folder in [dir.bin(), dir.plugins()] {
        fs::create_dir_all(&folder).map_err(at_path(&folder))?;
    }
    // A master's pod that was deleted by force can still be running.
    let lock = dir.lock()?;

    let credentials = Path::new(layout::CREDENTIALS);
    for (link, target) in [
        (dir.bin().join("sateen"), std::env::current_exe()?),
        (dir.token_file(), credentials.join(layout::TOKEN)),
        (dir.certificates(), credentials.to_owned()),
        (dir.master_token_file(), Path::new(layout::MASTER_TOKEN).join(layout::TOKEN)),
        (dir.staging(), layout::MEMORY.into()),
    ] {
        // Usually there is none. If one stays, making it fails and says why.
        let _ = fs::remove_file(&link);
        symlink(target, &link).map_err(at_path(&link))?;
    }
    // They are there already if only this process is new, and then they are the newer.
    if !dir.secrets().hidden_file().exists() {
        dir.secrets().create()?;
        for file in fs::read_dir(layout::SECRETS).into_iter().flatten().flatten() {
            if let Some(name) = file.file_name().to_str().filter(|name| is_name(name)) {
                dir.secrets().set(name, &Secrets::read_file(&file.path())?)?;
            }
        }
    }
    if is_master {
        // What earlier runs have left on the volume, if they were deleted from outside.
        let runs = fs::read_dir(dir.home().join("..")).into_iter().flatten().flatten();
        runs.filter(|it| Some(&*it.file_name()) != dir.home().file_name())
            .for_each(|it| _ = remove_folder(&it.path()));
    }
    Ok(lock)
}

/// Starts a master once the job is there, and again until one has ended it.
async fn keep_master(agent: &Agent) -> io::Result<()> {
    while !agent.dir.job_file().exists() {
        sleep(JOB_POLL).await;
    }
    let launch = master_launch(&agent.dir, &agent.dir.stored_job()?.job, MasterSlot::default());
    // Handlers can name its plugins.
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
