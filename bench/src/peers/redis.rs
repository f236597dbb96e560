//! Redis Streams with `appendfsync always`, one stream a case.

use std::process::Command;

use anyhow::Result;
use futures_util::future::try_join_all;
use redis::{AsyncConnectionConfig, Value, aio::MultiplexedConnection, io::tcp::TcpSettings};
use rustix::process::Signal;

use super::{Servers, poll};
use crate::{
    load::{CASES, Log, Shape, Writer, shape},
    payload::{ANY_STAMP, act},
};

pub struct Redis(Servers);

impl Redis {
    pub async fn start(servers: Servers, followers: usize) -> Result<Self> {
        let mut redis = Self(servers);
        for number in 0..=followers {
            redis.spawn(number).await?;
        }
        Ok(redis)
    }

    /// Returns once the server answers and, if it follows, has its copy on disk.
    async fn spawn(&mut self, number: usize) -> Result<()> {
        let (folder, mut server) = (self.0.folder().join(number.to_string()), Command::new("redis-server"));
        std::fs::create_dir(&folder)?;
        let settings = "--bind 127.0.0.1 --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0 --rdbcompression no --repl-diskless-sync-delay 0";
        server.args([
            "--port",
            &self.0.port(number).to_string(),
            "--save",
            "",
            "--client-output-buffer-limit",
            "replica 0 0 0",
        ]);
        server.args(settings.split(' ')).arg("--dir").arg(folder);
        if number > 0 {
            server.args(["--replicaof", "127.0.0.1", &self.0.port(0).to_string()]);
        }
        self.0.spawn(&mut server, Signal::KILL)?;
        poll(|| async {
            let info: String = redis::cmd("INFO").query_async(&mut self.connect(number).await?).await?;
            let is_durable = ["aof_enabled:1", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"]
                .iter()
                .all(|line| info.contains(line));
            Ok(is_durable && (number == 0 || info.contains("master_link_status:up")))
        })
        .await
    }

    async fn connect(&self, number: usize) -> Result<MultiplexedConnection> {
        let address = redis::IntoConnectionInfo::into_connection_info(("127.0.0.1", self.0.port(number)))?;
        let client = redis::Client::open(address.set_tcp_settings(TcpSettings::default().set_nodelay(true)))?;
        Ok(client
            .get_multiplexed_async_connection_with_config(&AsyncConnectionConfig::new().set_response_timeout(None))
            .await?)
    }
}

#[tonic::async_trait(?Send)]
impl Log for Redis {
    fn shapes(&self) -> &'static [Shape] {
        const { &[shape(64, 16, 64), shape(16, 64, 16), shape(64, 64, 64), shape(4, 250, 4)] }
    }

    async fn writers(&self, shape: Shape) -> Result<Vec<Box<dyn Writer>>> {
        let connections = try_join_all((0..shape.connections).map(|_| self.connect(0))).await?;
        Ok(connections.into_iter().cycle().take(shape.writers).map(|connection| Box::new(connection) as _).collect())
    }

    async fn await_followers(&self, _: usize) -> Result<()> {
        // WAITAOF waits for the connection's own last write, and so for all before it.
        let mut wait = redis::pipe();
        Ok(wait
            .cmd("SET")
            .arg(&["end", ""])
            .cmd("WAITAOF")
            .arg(&[1, 2, 0])
            .exec_async(&mut self.connect(0).await?)
            .await?)
    }

    async fn add_follower(&mut self, _: usize) -> Result<()> {
        self.spawn(3).await
    }

    async fn read_all(&self) -> Result<usize> {
        let mut readers = Vec::new();
        for number in 0..4 {
            let mut connection = self.connect(0).await?;
            readers.push(tokio::spawn(async move {
                let mut count = 0;
                for case in (number..CASES).step_by(4) {
                    count += redis::cmd("XRANGE")
                        .arg(case)
                        .arg(&["-", "+"])
                        .query_async::<Vec<Value>>(&mut connection)
                        .await?
                        .len();
                }
                Ok(count)
            }));
        }
        try_join_all(readers).await?.into_iter().sum()
    }
}

#[tonic::async_trait]
impl Writer for MultiplexedConnection {
    async fn write(&mut self, cases: &[usize]) -> Result<()> {
        let mut batch = redis::Pipeline::with_capacity(cases.len());
        cases.iter().for_each(|case| _ = batch.cmd("XADD").arg(case).arg(&["*", "act", &act(Some(ANY_STAMP), None)]));
        Ok(batch.exec_async(self).await?)
    }
}
