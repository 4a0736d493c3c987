//! How this process gets into etcd: TLS, and a user's token.

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, sync::Mutex, time::timeout};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::Interceptor,
    transport::{self, Channel},
};
use tower::service_fn;

use super::{
    Endpoint,
    members::needing_leader,
    wire::{Login, auth_client::AuthClient},
};
use crate::security::{self, ClientTls, File, Reloading, Secret, SecurityError};

/// etcd hashes the password with bcrypt, which is slow on purpose.
const LOGIN_DEADLINE: Duration = Duration::from_secs(5);
/// How long a refused password goes untried, so that a process with the wrong one does not keep etcd hashing.
const REFUSAL_LIFE: Duration = Duration::from_secs(2);

/// The default is no TLS and no user.
#[derive(Clone, Default)]
pub struct EtcdAccess {
    /// For every member.
    pub tls: Option<ClientTls>,
    pub user: Option<EtcdUser>,
}

#[derive(Clone)]
pub struct EtcdUser {
    name: String,
    password: Reloading<Secret>,
}

impl EtcdUser {
    pub fn new(name: String, password: Secret) -> Self {
        Self { name, password: Reloading::fixed(password) }
    }

    pub fn load(name: String, password: PathBuf) -> security::Result<Self> {
        let parse = |file: &File| -> Result<_, SecurityError> {
            Some(Secret::new(file.text()?)).filter(|it| !it.expose().is_empty()).ok_or_else(|| file.error("is empty"))
        };
        Ok(Self { name, password: Reloading::follow("etcd's password", move || File::read(&password), parse)? })
    }
}

impl EtcdAccess {
    /// It connects on first use.
    pub(super) fn channel(&self, endpoint: &Endpoint) -> Channel {
        let settings = transport::Endpoint::from(endpoint.uri.clone()).tcp_nodelay(true);
        let Some(tls) = self.tls.clone() else { return settings.connect_lazy() };
        let endpoint = endpoint.clone();
        settings.connect_with_connector_lazy(service_fn(move |_| {
            let (tls, endpoint) = (tls.clone(), endpoint.clone());
            async move {
                let stream = TcpStream::connect(endpoint.address()).await?;
                stream.set_nodelay(true)?;
                io::Result::Ok(TokioIo::new(tls.connect(endpoint.uri.host().unwrap_or_default(), stream).await?))
            }
        }))
    }
}

/// What a login gave, to send with each call. It is empty where etcd asks for no user.
#[derive(Clone, Default)]
pub struct Token(Arc<Option<AsciiMetadataValue>>);

impl Token {
    pub fn is_outdated(&self, status: &Status) -> bool {
        // With no token, an etcd that has begun to ask for users takes a client certificate's name for one.
        needs_login(status) || (self.0.is_none() && status.code() == Code::PermissionDenied)
    }
}

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &*self.0 {
            request.metadata_mut().insert("token", token.clone());
        }
        Ok(request)
    }
}

/// Whether a new login would help: the token has expired, etcd has restarted, or its users or their need have changed.
pub fn needs_login(status: &Status) -> bool {
    status.code() == Code::Unauthenticated
        || ["user name is empty", "revision of auth store is old", "revision in header is old"]
            .iter()
            .any(|cause| status.message().contains(cause))
}

/// The latest login at one member.
#[derive(Default)]
pub struct Session(Mutex<Option<(Instant, Result<Token, Status>)>>);

impl Session {
    /// Logs in unless there is a token other than `rejected`. Calls that need one at the same time share a login.
    pub async fn token(&self, user: &EtcdUser, channel: Channel, rejected: Option<&Token>) -> Result<Token, Status> {
        within(LOGIN_DEADLINE, self.renew(user, channel, rejected)).await
    }

    async fn renew(&self, user: &EtcdUser, channel: Channel, rejected: Option<&Token>) -> Result<Token, Status> {
        let mut latest = self.0.lock().await;
        match &*latest {
            Some((_, Ok(token))) if rejected.is_none_or(|it| !Arc::ptr_eq(&it.0, &token.0)) => return Ok(token.clone()),
            Some((at, Err(refusal))) if at.elapsed() < REFUSAL_LIFE => return Err(refusal.clone()),
            _ => *latest = None,
        }
        let outcome = log_in(user, channel).await;
        if outcome.as_ref().err().is_none_or(|status| status.code() == Code::InvalidArgument) {
            *latest = Some((Instant::now(), outcome.clone()));
        }
        outcome
    }
}

async fn log_in(user: &EtcdUser, channel: Channel) -> Result<Token, Status> {
    let login = Login { name: user.name.clone(), password: user.password.current().expose().to_owned() };
    match AuthClient::new(channel).authenticate(needing_leader(login)).await {
        Ok(reply) => {
            let token = AsciiMetadataValue::try_from(reply.into_inner().token);
            let mut token = token.map_err(|_| Status::internal("its token cannot be sent in a header"))?;
            token.set_sensitive(true);
            Ok(Token(Arc::new(Some(token))))
        }
        // So a cluster can be given its user before etcd starts to ask for one.
        Err(status) if status.message().contains("authentication is not enabled") => Ok(Token::default()),
        Err(status) => Err(status),
    }
}

pub async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    timeout(deadline, call).await.unwrap_or_else(|_| Err(Status::unavailable(format!("no answer within {deadline:?}"))))
}
