//! Serves until told to stop, and then drains.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::{Router, serve::ListenerExt};
use tokio::{net::TcpListener, sync::oneshot};

use crate::limits::Limits;

/// Leaves time to return leases within the 30 seconds that Kubernetes gives by default.
const GRACE: Duration = Duration::from_secs(25);

pub(crate) async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| {
        format!("--listen takes a free address such as 127.0.0.1:3000, and {address:?} is not one")
    })
}

pub(crate) async fn serve(
    listener: TcpListener,
    app: Router,
    limits: &Limits,
) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    tracing::info!("listening on {}", listener.local_addr()?);

    // Without this, the second write of a streamed response can wait 40 ms for an ACK.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let (close, closing) = oneshot::channel::<()>();
    let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { closing.await.unwrap_or_default() });
    let server = tokio::spawn(server.into_future());

    stop.await;
    tracing::info!("draining");
    // The port stays open through the drain, so that callers get a 503 that they can retry elsewhere.
    let drained = tokio::time::timeout(GRACE, async {
        limits.drain().await;
        drop(close);
        server.await
    });
    if drained.await.is_err() {
        tracing::warn!("cutting off the requests that still run after {GRACE:?}");
    }
    // Last, because requests spend leases until they end.
    limits.shutdown().await;
    tracing::info!("stopped");
    Ok(())
}

/// Listens for SIGTERM and Ctrl-C from this call on, not only from the first poll.
#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await.unwrap_or_default() })
}
