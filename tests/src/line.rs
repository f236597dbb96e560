//! A TCP relay that counts what crosses it, and that can be slow. It takes in all that it is sent at once, as a relay
//! with large buffers does.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub struct Line {
    pub url: String,
    counts: Arc<Counts>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Counts {
    bytes: AtomicUsize,
    connections: AtomicUsize,
}

impl Line {
    /// With `bits_a_second`, each direction of each connection is that slow.
    pub async fn to(node: SocketAddr, bits_a_second: Option<u32>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, counts) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Counts>::default());
        let (mut task, own) = (JoinSet::new(), counts.clone());
        task.spawn(async move {
            let mut directions = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                let Ok(far) = TcpStream::connect(node).await else { continue };
                own.connections.fetch_add(1, Ordering::Relaxed);
                near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                let (near, far) = (near.into_split(), far.into_split());
                directions.spawn(carry(near.0, far.1, own.clone(), bits_a_second));
                directions.spawn(carry(far.0, near.1, own.clone(), bits_a_second));
            }
        });
        Self { url, counts, _task: task }
    }

    /// In both directions.
    pub fn bytes(&self) -> usize {
        self.counts.bytes.load(Ordering::Relaxed)
    }

    pub fn connections(&self) -> usize {
        self.counts.connections.load(Ordering::Relaxed)
    }
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, counts: Arc<Counts>, bits_a_second: Option<u32>) {
    let (buffer, mut buffered) = mpsc::unbounded_channel();
    let taking = async move {
        let (mut bytes, mut due) = ([0; 4096], Instant::now());
        while let Ok(count @ 1..) = from.read(&mut bytes).await {
            due = due.max(Instant::now())
                + bits_a_second.map_or(Duration::ZERO, |rate| Duration::from_secs(8 * count as u64) / rate);
            _ = buffer.send((due, bytes[..count].to_vec()));
        }
    };
    let passing = async move {
        while let Some((due, bytes)) = buffered.recv().await {
            if bits_a_second.is_some() {
                sleep_until(due).await;
            }
            counts.bytes.fetch_add(bytes.len(), Ordering::Relaxed);
            _ = to.write_all(&bytes).await;
        }
    };
    tokio::join!(taking, passing);
}
