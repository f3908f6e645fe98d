package main

import (
	"time"

	"go.temporal.io/sdk/workflow"
)

// plainLock is the lock's side of the Go protocol with nothing added.
type plainLock struct {
	linger time.Duration
}

func (l plainLock) run(ctx workflow.Context, _, _ string, unlockTimeout time.Duration) error {
	requests := workflow.GetSignalChannel(ctx, requestSignal)
	for {
		var caller string
		if !l.next(ctx, requests, &caller) {
			return nil
		}
		release := "unlock-event-" + caller
		granted := workflow.SignalExternalWorkflow(ctx, caller, "", acquireSignal, release)
		if granted.Get(ctx, nil) == nil {
			workflow.GetSignalChannel(ctx, release).ReceiveWithTimeout(ctx, unlockTimeout, nil)
		}
	}
}

func (l plainLock) next(ctx workflow.Context, requests workflow.ReceiveChannel, caller *string) bool {
	if requests.Len() == 0 && l.linger > 0 {
		if _, err := workflow.AwaitWithTimeout(ctx, l.linger, func() bool { return requests.Len() > 0 }); err != nil {
			return false
		}
	}
	return requests.ReceiveAsync(caller)
}
