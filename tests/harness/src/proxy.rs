//! A TCP proxy that misbehaves on request.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, net};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

/// Reads that may wait out a delay at once, in each direction of a connection.
const BACKLOG: usize = 4096;

/// One way through a [`Proxy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Requests,
    /// From the server to the client.
    Replies,
}

/// Forwards one loopback port to another, on a thread of its own, until it is dropped.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Shared {
    faults: watch::Sender<Faults>,
    accepted: AtomicUsize,
    swallowed: AtomicUsize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    /// By direction, as is `swallow`.
    delay: [Duration; 2],
    swallow: [bool; 2],
    refuse: bool,
    /// A connection lives until this changes.
    cuts: u64,
    stopped: bool,
}

impl Proxy {
    /// Starts to forward to `server_port` on loopback, faithfully.
    pub fn start(server_port: u16) -> Self {
        let listener = net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind the proxy");
        listener.set_nonblocking(true).expect("make the listener asynchronous");
        let port = listener.local_addr().expect("read the proxy's port").port();
        let shared = Arc::<Shared>::default();
        let serving = serve(listener, server_port, Arc::clone(&shared));
        let thread = thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("start the proxy's runtime").block_on(serving);
        });
        Self { port, shared, thread: Some(thread) }
    }

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The port to connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Adds latency in one direction. A new delay also applies to what is already waiting.
    pub fn delay(&self, direction: Direction, delay: Duration) {
        self.shared.faults.send_modify(|faults| faults.delay[direction as usize] = delay);
    }

    /// Discards what is sent in one direction, and leaves the connections open.
    ///
    /// TCP delivers nothing after a gap, so a connection that has lost bytes stays silent in that
    /// direction even after [`heal`](Self::heal). Follow with [`cut`](Self::cut) to close it.
    pub fn swallow(&self, direction: Direction) {
        self.shared.faults.send_modify(|faults| faults.swallow[direction as usize] = true);
    }

    /// Closes the open connections, with whatever they still hold. New ones work.
    pub fn cut(&self) {
        self.shared.faults.send_modify(|faults| faults.cuts += 1);
    }

    /// Closes the open connections, and new ones as they arrive.
    pub fn refuse(&self) {
        self.shared.faults.send_modify(|faults| faults.refuse = true);
        self.cut();
    }

    /// Stops delaying, swallowing and refusing.
    pub fn heal(&self) {
        self.shared
            .faults
            .send_modify(|faults| *faults = Faults { cuts: faults.cuts, ..Faults::default() });
    }

    /// How many connections have arrived so far, refused ones included.
    pub fn accepted(&self) -> usize {
        self.shared.accepted.load(Ordering::SeqCst)
    }

    /// How many bytes have been discarded so far.
    pub fn swallowed(&self) -> usize {
        self.shared.swallowed.load(Ordering::SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.faults.send_modify(|faults| faults.stopped = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

async fn serve(listener: net::TcpListener, server_port: u16, shared: Arc<Shared>) {
    let listener = TcpListener::from_std(listener).expect("register the listener");
    let mut faults = shared.faults.subscribe();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = faults.wait_for(|faults| faults.stopped) => return,
        };
        let Ok((client, _)) = accepted else { continue };
        let Faults { refuse, cuts, .. } = *faults.borrow();
        shared.accepted.fetch_add(1, Ordering::SeqCst);
        if !refuse {
            tokio::spawn(connect(client, server_port, cuts, Arc::clone(&shared)));
        }
    }
}

async fn connect(
    mut client: TcpStream,
    server_port: u16,
    cuts: u64,
    shared: Arc<Shared>,
) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let mut faults = shared.faults.subscribe();
    let both_ways = async {
        tokio::try_join!(
            forward(from_client, to_server, Direction::Requests, &shared),
            forward(from_server, to_client, Direction::Replies, &shared),
        )
    };
    tokio::select! {
        // The cut comes first, so that nothing sent after it gets through.
        biased;
        _ = faults.wait_for(|faults| faults.cuts != cuts) => Ok(()),
        ended = both_ways => ended.map(drop),
    }
}

/// Reads and writes side by side, so that a delay adds latency without limiting throughput.
async fn forward(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    direction: Direction,
    shared: &Shared,
) -> io::Result<()> {
    let (queue, mut queued) = mpsc::channel(BACKLOG);
    let read = async move {
        let mut buffer = vec![0; 16 * 1024];
        let mut has_gap = false;
        while let Ok(len @ 1..) = from.read(&mut buffer).await {
            has_gap |= shared.faults.borrow().swallow[direction as usize];
            if has_gap {
                shared.swallowed.fetch_add(len, Ordering::SeqCst);
            } else if queue.send((Instant::now(), buffer[..len].to_vec())).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    let write = async {
        while let Some((arrived, bytes)) = queued.recv().await {
            wait_out_delay(arrived, direction, shared).await;
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}

async fn wait_out_delay(arrived: Instant, direction: Direction, shared: &Shared) {
    let mut faults = shared.faults.subscribe();
    loop {
        let due = arrived + faults.borrow_and_update().delay[direction as usize];
        if due <= Instant::now() {
            return;
        }
        tokio::select! {
            () = sleep_until(due) => {}
            _ = faults.changed() => {}
        }
    }
}
