//! Connections after their handshakes, and a listener that no slow handshake holds up.

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::serve::Listener;
use futures::{FutureExt, Stream, future::BoxFuture, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tonic::transport::server::Connected;

pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

/// A connection, with or without TLS. Each gRPC request on it carries `Caller` as an extension.
pub struct Socket<Caller = ()> {
    stream: Pin<Box<dyn Duplex>>,
    caller: Caller,
}

impl Socket {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        Self { stream: Box::pin(stream), caller: () }
    }

    pub(super) fn opened_by<Caller>(self, caller: Caller) -> Socket<Caller> {
        Socket { stream: self.stream, caller }
    }
}

impl<Caller: Clone + Send + Sync + 'static> Connected for Socket<Caller> {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl<Caller: Unpin> AsyncRead for Socket<Caller> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // HTTP's own framing shows a message that was cut short, so a peer that skips TLS's farewell has just closed.
        self.stream.as_mut().poll_read(context, to).map(|outcome| match outcome {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            outcome => outcome,
        })
    }
}

impl<Caller: Unpin> AsyncWrite for Socket<Caller> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}

type Handshake<Caller> = Box<dyn Fn(TcpStream, SocketAddr) -> BoxFuture<'static, io::Result<Socket<Caller>>> + Send>;

/// Yields the connections whose handshakes succeed in time, with `TCP_NODELAY`, which tonic and axum leave off.
pub struct Acceptor<Caller = ()> {
    listener: TcpListener,
    handshake: Handshake<Caller>,
    pending: JoinSet<Option<(Socket<Caller>, SocketAddr)>>,
}

impl<Caller: Send + Unpin + 'static> Acceptor<Caller> {
    pub fn new<F>(listener: TcpListener, handshake: impl Fn(TcpStream, SocketAddr) -> F + Send + 'static) -> Self
    where
        F: Future<Output = io::Result<Socket<Caller>>> + Send + 'static,
    {
        let handshake = Box::new(move |stream, address| handshake(stream, address).boxed());
        Self { listener, handshake, pending: JoinSet::new() }
    }

    /// For tonic.
    pub fn into_stream(self) -> impl Stream<Item = io::Result<Socket<Caller>>> + Send {
        stream::unfold(self, |mut acceptor| async move { Some((Ok(acceptor.accept().await.0), acceptor)) })
    }

    fn begin(&mut self, stream: TcpStream, address: SocketAddr) {
        if let Err(error) = stream.set_nodelay(true) {
            tracing::debug!(%address, %error, "cannot set TCP_NODELAY");
        }
        let handshake = timeout(HANDSHAKE_TIME, (self.handshake)(stream, address));
        self.pending.spawn(async move {
            let outcome = handshake.await.unwrap_or_else(|late| Err(late.into()));
            let socket = outcome.inspect_err(|error| tracing::debug!(%address, %error, "a handshake failed"));
            Some((socket.ok()?, address))
        });
    }
}

impl<Caller: Send + Unpin + 'static> Listener for Acceptor<Caller> {
    type Io = Socket<Caller>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.pending.join_next() => {
                    if let Ok(Some(connection)) = ended {
                        return connection;
                    }
                }
                (stream, address) = Listener::accept(&mut self.listener) => self.begin(stream, address),
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
