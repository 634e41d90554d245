//! A job's two trees in the coordination store, from their creation to their removal.

use std::rc::Rc;
use std::{fs, io};

use futures::future::select_all;
use sateen_credentials::Token;
use sateen_job_folder::JobDir;
use sateen_machine::{at_path, remove_folder};
use sateen_model::LaunchId;
use sateen_spec::{Coordination, Ensemble, Job};

use crate::{Client, Host, Tree};

/// The files of the shared tree and of the masters' own tree.
const FILES: [&str; 2] = ["shared.redb", "master.redb"];

/// A master's clients of the two trees.
pub struct MasterSessions {
    pub shared: Rc<Client>,
    pub own: Rc<Client>,
    /// The hosts of the embedded trees, with the shared tree's first. Empty with ZooKeeper.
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

/// Creates both trees. A run does this first, so that an unreachable ensemble changes nothing.
pub async fn plant_in_zookeeper(
    ensemble: &Ensemble,
    job: &str,
    tokens: &[Token; 2],
) -> io::Result<()> {
    let [shared, own] = trees(ensemble, job, tokens);
    tokio::try_join!(shared.plant(), own.plant()).map(drop).map_err(io::Error::other)
}

/// Creates the store's folder. With ZooKeeper it is empty, and shows there are trees to remove.
pub fn plant_in_folder(dir: &JobDir, config: &Coordination) -> io::Result<()> {
    fs::create_dir(dir.store()).map_err(at_path(&dir.store()))?;
    let mut files = FILES.iter().filter(|_| config.zookeeper.is_none());
    files.try_for_each(|file| Host::plant(&dir.store().join(file)))
}

/// Creates the trees from a remote master, since the user cannot reach its disk or its ZooKeeper.
pub async fn plant_from_within(dir: &JobDir, job: &Job) -> io::Result<()> {
    // A master creates the event journal after the trees, and before it stores anything.
    if dir.events().exists() || dir.master_address().is_some() {
        return Ok(());
    }
    if let Some(ensemble) = &job.coordination.zookeeper {
        plant_in_zookeeper(ensemble, &job.name, &[dir.token()?, dir.master_token()?]).await?;
    }
    remove_folder(&dir.store()).and_then(|()| plant_in_folder(dir, &job.coordination))
}

/// Describes where a job's shared tree is, for the user.
pub fn describe(dir: &JobDir, config: &Coordination) -> io::Result<String> {
    let Some(ensemble) = &config.zookeeper else { return Ok("embedded".into()) };
    Ok(format!("{}{}", ensemble.servers, trees_of(ensemble, dir)?[0].root()))
}

/// Removes the trees of a job that has ended. A second call does nothing.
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
