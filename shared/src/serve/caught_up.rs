//! The tower layer that has a manager catch up with a shared log before it looks at a call, or at its token.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use http::{Request, Response};
use tonic::{Status, body::Body};
use tower::Service;

use super::{Node, auth::GUARDED_PATHS, page::SIGNED_IN_PATHS};
use crate::core::Core;

/// Calls and signed-in pages. Health, reflection and metrics need no log.
const PATHS: [&str; 2] = [GUARDED_PATHS, SIGNED_IN_PATHS];

pub(super) struct CaughtUp<C, S> {
    pub node: Arc<Node<C>>,
    pub inner: S,
}

impl<C, S: Clone> Clone for CaughtUp<C, S> {
    fn clone(&self) -> Self {
        Self { node: self.node.clone(), inner: self.inner.clone() }
    }
}

impl<C: Core, S> Service<Request<Body>> for CaughtUp<C, S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send> + Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<Response<Body>, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        if self.node.wishes.is_none() || !PATHS.iter().any(|path| request.uri().path().starts_with(path)) {
            return Either::Left(self.inner.call(request));
        }
        // It is this one that is ready, and not its clone.
        let clone = self.clone();
        let Self { node, mut inner } = std::mem::replace(self, clone);
        let answer = async move {
            match node.catch_up().await {
                Ok(()) => inner.call(request).await,
                Err(refusal) => Ok(Status::from(refusal).into_http()),
            }
        };
        Either::Right(answer.boxed())
    }
}
