//! A job's two trees in the coordination store, from their planting to their removal.

use std::rc::Rc;
use std::{fs, io};

use futures::future::select_all;
use sateen_credentials::Token;
use sateen_job_folder::JobDir;
use sateen_machine::{at_path, remove_folder};
use sateen_model::LaunchId;
use sateen_spec::{Coordination, Ensemble, Job};

use crate::{Client, Host, Tree};

/// The shared tree's, and the masters' own.
const FILES: [&str; 2] = ["shared.redb", "master.redb"];

/// A master's sessions.
pub struct MasterSessions {
    pub shared: Rc<Client>,
    pub own: Rc<Client>,
    /// Empty with ZooKeeper. The shared tree's comes first.
    pub hosts: Vec<Rc<Host>>,
}

fn trees(ensemble: &Ensemble, job: &str, [token, master_token]: &[Token; 2]) -> [Tree; 2] {
    let shared = Tree::shared(ensemble, job, token);
    [shared.clone(), shared.for_masters(master_token)]
}

fn trees_of(ensemble: &Ensemble, dir: &JobDir) -> io::Result<[Tree; 2]> {
    Ok(trees(ensemble, dir.name(), &[dir.token()?, dir.master_token()?]))
}

impl MasterSessions {
    pub fn open(dir: &JobDir, config: &Coordination, owner: &LaunchId) -> io::Result<Self> {
        let (timeout, mut hosts) = (config.session_timeout, Vec::new());
        let [shared, own] = match &config.zookeeper {
            Some(ensemble) => trees_of(ensemble, dir)?
                .map(|tree| Client::start(tree.backend(timeout), owner.clone())),
            None => {
                for file in FILES {
                    hosts.push(Host::open(&dir.store().join(file), timeout)?);
                }
                [0, 1].map(|place| Client::start(hosts[place].backend(), owner.clone()))
            }
        };
        Ok(Self { shared, own, hosts })
    }

    /// Serves the trees that this process hosts, until one cannot be written.
    pub async fn host(&self) -> io::Error {
        match &self.hosts[..] {
            [] => std::future::pending().await,
            hosts => select_all(hosts.iter().map(|host| Box::pin(host.run()))).await.0,
        }
    }
}

/// Done before anything else of a run, so that an ensemble which cannot be reached costs nothing.
pub async fn plant_in_zookeeper(
    ensemble: &Ensemble,
    job: &str,
    tokens: &[Token; 2],
) -> io::Result<()> {
    let [shared, own] = trees(ensemble, job, tokens);
    tokio::try_join!(shared.plant(), own.plant()).map(drop).map_err(io::Error::other)
}

/// With ZooKeeper the folder is empty, and shows that there are trees to remove.
pub fn plant_in_folder(dir: &JobDir, config: &Coordination) -> io::Result<()> {
    fs::create_dir(dir.store()).map_err(at_path(&dir.store()))?;
    let mut files = FILES.iter().filter(|_| config.zookeeper.is_none());
    files.try_for_each(|file| Host::plant(&dir.store().join(file)))
}

/// For a master on another machine, since the user's machine reaches neither its disk nor its ZooKeeper.
pub async fn plant_from_within(dir: &JobDir, job: &Job) -> io::Result<()> {
    // A master makes the journal after the trees, and before it stores anything.
    if dir.events().exists() || dir.master_address().is_some() {
        return Ok(());
    }
    if let Some(ensemble) = &job.coordination.zookeeper {
        plant_in_zookeeper(ensemble, &job.name, &[dir.token()?, dir.master_token()?]).await?;
    }
    remove_folder(&dir.store()).and_then(|()| plant_in_folder(dir, &job.coordination))
}

/// Where a job's shared tree is, for a user.
pub fn describe(dir: &JobDir, config: &Coordination) -> io::Result<String> {
    let Some(ensemble) = &config.zookeeper else { return Ok("embedded".into()) };
    Ok(format!("{}{}", ensemble.servers, trees_of(ensemble, dir)?[0].root()))
}

/// Once the job has ended. It does nothing the second time.
pub async fn remove(dir: &JobDir) -> io::Result<()> {
    if !dir.store().exists() {
        return Ok(());
    }
    if let Some(ensemble) = &dir.stored_job()?.job.coordination.zookeeper {
        let [shared, own] = trees_of(ensemble, dir)?;
        let left = |error| {
            io::Error::other(format!("{error}; {} and {} stay there", shared.root(), own.root()))
        };
        tokio::try_join!(shared.remove(), own.remove()).map_err(left)?;
    }
    remove_folder(&dir.store())
}
