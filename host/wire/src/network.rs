//! Drives the protocol with real time and real connections.

use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;
use sateen_credentials::Credentials;
use sateen_model::ServerId;
use sateen_protocol::{CallError, Driver};

use crate::ServerStub;
use crate::handshake::Traffic;
use crate::transport::{Spawn, connect_for, spawn_here};

pub type Router = sateen_protocol::Router<Network>;

pub struct Network {
    credentials: Credentials,
    traffic: Traffic,
    spawn: Rc<Spawn>,
}

impl Network {
    /// For a master, whose calls a server answers however busy it is.
    pub fn for_control(credentials: Credentials) -> Self {
        Self { credentials, traffic: Traffic::Control, spawn: Rc::new(spawn_here) }
    }

    /// For a client or a server, whose connections go to a server's serving threads.
    pub fn for_bulk(credentials: Credentials) -> Self {
        Self { traffic: Traffic::Bulk, ..Self::for_control(credentials) }
    }

    /// Gives its tasks to `spawn`, and not to the thread's [`tokio::task::LocalSet`].
    #[must_use]
    pub fn spawning(self, spawn: impl Fn(LocalBoxFuture<'static, ()>) + 'static) -> Self {
        Self { spawn: Rc::new(spawn), ..self }
    }
}

impl Driver for Network {
    type Link = ServerStub;

    async fn connect(&self, _: ServerId, address: &str) -> Result<ServerStub, CallError> {
        let connected = connect_for(self.traffic, address, &self.credentials, &*self.spawn).await;
        connected.map(ServerStub::over)
    }

    fn now(&self) -> Duration {
        static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
        BEGAN.elapsed()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        (self.spawn)(Box::pin(task));
    }
}
