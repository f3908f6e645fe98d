package main

import (
	"context"
	"fmt"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"
)

// Job locks a resource Rounds times. While it holds the lock it runs Activity, if there is one,
// with Name as the argument.
type Job struct {
	LockType      string        `json:"lock_type"`
	Namespace     string        `json:"namespace"`
	Resource      string        `json:"resource"`
	UnlockTimeout time.Duration `json:"unlock_timeout_ns"`
	Rounds        int           `json:"rounds"`
	Activity      string        `json:"activity"`
	ActivityQueue string        `json:"activity_queue"`
	Name          string        `json:"name"`
}

func (j Job) lockID() string {
	return fmt.Sprintf("mutex:%s:%s", j.Namespace, j.Resource)
}

type callers struct {
	temporal  client.Client
	lockQueue string
	// With lockAttempts, the lock workflow is started with a retry policy.
	lockAttempts int32
}

// job returns the name of the release signal of each grant.
func (c *callers) job(ctx workflow.Context, job Job) ([]string, error) {
	ctx = workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{
		StartToCloseTimeout: time.Minute,
	})
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		TaskQueue:           job.ActivityQueue,
		StartToCloseTimeout: time.Minute,
	})
	self := workflow.GetInfo(ctx).WorkflowExecution.ID
	var releases []string
	for range job.Rounds {
		var runID, release string
		if err := workflow.ExecuteLocalActivity(ctx, c.ask, job, self).Get(ctx, &runID); err != nil {
			return nil, err
		}
		workflow.GetSignalChannel(ctx, acquireSignal).Receive(ctx, &release)
		releases = append(releases, release)
		if job.Activity != "" {
			if err := workflow.ExecuteActivity(ctx, job.Activity, job.Name).Get(ctx, nil); err != nil {
				return nil, err
			}
		}
		sent := workflow.SignalExternalWorkflow(ctx, job.lockID(), runID, release, releaseArgument)
		if err := sent.Get(ctx, nil); err != nil {
			return nil, err
		}
	}
	return releases, nil
}

// contend is the benchmark's caller, with an empty critical section.
func (c *callers) contend(ctx workflow.Context, resource string, rounds int) error {
	_, err := c.job(ctx, Job{
		LockType:      lockTypes[0],
		Namespace:     "go",
		Resource:      resource,
		UnlockTimeout: 10 * time.Minute,
		Rounds:        rounds,
	})
	return err
}

// ask returns the ID of the lock's run, which the release has to name.
func (c *callers) ask(ctx context.Context, job Job, caller string) (string, error) {
	options := client.StartWorkflowOptions{TaskQueue: c.lockQueue}
	if c.lockAttempts > 0 {
		options.RetryPolicy = &temporal.RetryPolicy{MaximumAttempts: c.lockAttempts}
	}
	run, err := c.temporal.SignalWithStartWorkflow(ctx, job.lockID(), requestSignal, caller,
		options, job.LockType, job.Namespace, job.Resource, job.UnlockTimeout)
	if err != nil {
		return "", err
	}
	return run.GetRunID(), nil
}
