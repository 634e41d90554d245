//! A tree on a ZooKeeper ensemble.

mod session;

use std::fs;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use sateen_credentials::Token;
use sateen_model::store::StoreError;
use sateen_spec::{Ensemble, EnsembleTls};
use sha2::{Digest, Sha256};
use tokio::time::timeout;
use zookeeper_client::{self as zk, Acl, Acls, AuthId, CreateMode, Permission};

use crate::{Backend, RECIPES, Result, Session};
use session::ZooKeeperSession;

/// The time limit for creating or removing a tree, which a user is waiting for.
const CHORE_LIMIT: Duration = Duration::from_secs(5);

/// A job's subtree in ZooKeeper. Only sessions that know its password can read or change it.
///
/// Its name and password are derived from a token, so each run of a job has its own. ZooKeeper
/// takes a password in the clear, so the password is never the token itself.
#[derive(Clone)]
pub struct Tree {
    ensemble: Ensemble,
    name: String,
    password: String,
}

fn derive(purpose: &str, token: &Token) -> String {
    hex::encode(Sha256::new().chain_update(purpose).chain_update(token.bytes()).finalize())
}

impl Tree {
    /// The tree that all processes of a job share.
    pub fn shared(ensemble: &Ensemble, job: &str, token: &Token) -> Self {
        let name = format!("{job}-{}", &derive("tree", token)[..12]);
        Self { ensemble: ensemble.clone(), name, password: derive("password", token) }
    }

    /// The sibling of a shared tree, which only the job's masters can use.
    pub fn for_masters(&self, master_token: &Token) -> Self {
        let (name, password) = (format!("{}-master", self.name), derive("password", master_token));
        Self { ensemble: self.ensemble.clone(), name, password }
    }

    pub fn root(&self) -> String {
        format!("{}/{}", self.ensemble.chroot, self.name)
    }

    pub fn backend(&self, timeout: Duration) -> impl Backend + use<> {
        ZooKeeper { tree: self.clone(), timeout }
    }

    async fn connect(
        &self,
        session_timeout: Duration,
    ) -> std::result::Result<zk::Client, zk::Error> {
        let credential = format!("sateen:{}", self.password);
        let connector = zk::Client::connector()
            .with_auth("digest", credential.as_bytes())
            .with_session_timeout(session_timeout);
        let Ensemble { servers, tls, .. } = &self.ensemble;
        match tls {
            Some(files) => connector.with_tls(tls_options(files)?).secure_connect(servers).await,
            None => connector.connect(servers).await,
        }
    }

    fn explain(&self, error: &zk::Error) -> String {
        let servers = &self.ensemble.servers;
        match error {
            zk::Error::Timeout | zk::Error::NoHosts | zk::Error::ConnectionLoss => {
                format!("cannot reach ZooKeeper at {servers}")
            }
            _ => format!("ZooKeeper at {servers}: {}: {error}", self.root()),
        }
    }

    /// Runs `chore`, and retries if the connection is lost or another client gets in its way.
    async fn chore(
        &self,
        chore: impl AsyncFn(&zk::Client) -> std::result::Result<(), zk::Error>,
    ) -> Result<()> {
        let work = async {
            let client = self.connect(2 * CHORE_LIMIT).await?;
            let done = loop {
                match chore(&client).await {
                    Err(zk::Error::ConnectionLoss | zk::Error::Custom(_) | zk::Error::NotEmpty) => {
                    }
                    done => break done,
                }
            };
            session::close(client).await;
            done
        };
        match timeout(CHORE_LIMIT, work).await {
            Ok(done) => done.map_err(|error| StoreError::Failed(self.explain(&error))),
            Err(_) => Err(StoreError::Failed(format!(
                "{} within {CHORE_LIMIT:?}",
                self.explain(&zk::Error::Timeout)
            ))),
        }
    }

    /// Creates the tree, and the chroot if that is missing.
    pub async fn plant(&self) -> Result<()> {
        // Other users keep their jobs under the same chroot.
        let shared = Permission::READ | Permission::CREATE | Permission::DELETE;
        let shared = [Acl::new(shared, AuthId::anyone())];
        let (chroot, root) = (&self.ensemble.chroot, self.root());
        self.chore(async |client| {
            if !chroot.is_empty() && client.check_stat(chroot).await?.is_none() {
                client.mkdir(chroot, &CreateMode::Persistent.with_acls(Acls::new(&shared))).await?;
            }
            // The root gets a child at once, since the chroot's ACL lets anyone delete it if empty.
            let own = CreateMode::Persistent.with_acls(Acls::creator_all());
            let mut both = client.new_multi_writer();
            both.add_create(&root, &[], &own)?;
            both.add_create(&format!("{root}{RECIPES}"), &[], &own)?;
            match both.commit().await.map_err(zk::Error::from) {
                Ok(_) | Err(zk::Error::NodeExists) => Ok(()),
                Err(error) => Err(error),
            }
        })
        .await
    }

    /// Deletes the tree with all its entries, if it exists.
    pub async fn remove(&self) -> Result<()> {
        self.chore(async |client| remove(client, self.root()).await).await
    }
}

fn tls_options(files: &EnsembleTls) -> std::result::Result<zk::TlsOptions, zk::Error> {
    const UNREADABLE: &&str = &"a file of `coordination.tls` cannot be read";
    let read = |path| fs::read_to_string(path).map_err(|_| zk::Error::BadArguments(UNREADABLE));
    let options = zk::TlsOptions::new().with_pem_ca(&read(&files.authority)?)?;
    match &files.identity {
        Some([certificate, key]) => options.with_pem_identity(&read(certificate)?, &read(key)?),
        None => Ok(options),
    }
}

async fn remove(client: &zk::Client, path: String) -> std::result::Result<(), zk::Error> {
    let removed = async {
        let children = client.list_children(&path).await?;
        try_join_all(
            children.iter().map(|name| Box::pin(remove(client, format!("{path}/{name}")))),
        )
        .await?;
        client.delete(&path, None).await
    };
    match removed.await {
        Err(zk::Error::NoNode) => Ok(()),
        removed => removed,
    }
}

struct ZooKeeper {
    tree: Tree,
    timeout: Duration,
}

#[async_trait(?Send)]
impl Backend for ZooKeeper {
    async fn open(&self) -> Result<Box<dyn Session>> {
        let client = self.tree.connect(self.timeout).await.map_err(|error| match error {
            zk::Error::AuthFailed | zk::Error::BadArguments(_) => {
                StoreError::Failed(self.tree.explain(&error))
            }
            _ => StoreError::Lost(self.tree.explain(&error)),
        })?;
        let root = self.tree.root();
        let wrong = |_| StoreError::Failed(format!("ZooKeeper takes no path {root:?}"));
        Ok(Box::new(ZooKeeperSession::new(client.chroot(&root).map_err(wrong)?)))
    }
}
