apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  annotations:
    workflows.argoproj.io/description: Train a model by reinforcement learning to be a good agent in any harness.
  name: lorimer-train
spec:
  arguments:
    parameters:
    - description: A Hugging Face name, or s3://bucket/folder.
      name: model
      value: HuggingFaceTB/SmolLM2-135M-Instruct
    - description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
      name: tasks
      value: builtin
    - description: How many times to rewrite tasks, train and evaluate.
      name: rounds
      value: '2'
    - description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The default is 18 white-box ones.
      name: harnesses
      value: default
    - description: Harnesses only to evaluate in, or none. The default is 18 other white-box ones.
      name: held_out_harnesses
      value: default
    - description: GPUs for each of the trainer's pods.
      name: train_gpus
      value: '0'
    - description: GPUs for each model server. With any, it is vLLM.
      name: engine_gpus
      value: '0'
    - description: How many pods share a stage's episodes.
      name: workers
      value: '1'
    - description: Runs with the same series name continue from one another. Set it for a schedule.
      name: series
      value: none
    - description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
      name: settings
      value: none
    - description: new, for a run under LORIMER_STORE, or s3://bucket/folder to resume one.
      name: run
      value: new
    - description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
      name: image
  entrypoint: main
  podGC:
    deleteDelayDuration: 24h
    strategy: OnWorkflowSuccess
  serviceAccountName: lorimer
  templates:
  - name: main
    steps:
    - - arguments:
          parameters:
          - name: goal
            value: train
          - name: model
            value: '{{workflow.parameters.model}}'
          - name: tasks
            value: '{{workflow.parameters.tasks}}'
          - name: rounds
            value: '{{workflow.parameters.rounds}}'
          - name: harnesses
            value: '{{workflow.parameters.harnesses}}'
          - name: held_out_harnesses
            value: '{{workflow.parameters.held_out_harnesses}}'
          - name: train_gpus
            value: '{{workflow.parameters.train_gpus}}'
          - name: engine_gpus
            value: '{{workflow.parameters.engine_gpus}}'
          - name: workers
            value: '{{workflow.parameters.workers}}'
          - name: series
            value: '{{workflow.parameters.series}}'
          - name: settings
            value: '{{workflow.parameters.settings}}'
          - name: run
            value: '{{workflow.parameters.run}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: start
        template: start
    - - arguments:
          artifacts:
          - from: '{{steps.start.outputs.artifacts.base_model}}'
            name: base_model
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: prepare
        template: prepare
    - - arguments:
          artifacts:
          - from: '{{steps.prepare.outputs.artifacts.tasks}}'
            name: tasks
          - from: '{{steps.start.outputs.artifacts.base_model}}'
            name: base_model
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: warm-start
        template: warm-start
    - - arguments:
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: probe
        template: probe
    - - arguments:
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
          - name: worker_numbers
            value: '{{steps.start.outputs.parameters.worker_numbers}}'
          - name: numbers
            value: '{{steps.start.outputs.parameters.round_numbers}}'
        name: rounds
        template: rounds
    - - arguments:
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: judge
        template: judge
    - - arguments:
          artifacts:
          - from: '{{steps.prepare.outputs.artifacts.tasks}}'
            name: tasks
          - from: '{{steps.start.outputs.artifacts.base_model}}'
            name: base_model
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: publish
        template: publish
  - container:
      args:
      - stage
      - start
      - --retries=2
      - --goal={{inputs.parameters.goal}}
      - --field=model={{inputs.parameters.model}}
      - --field=tasks={{inputs.parameters.tasks}}
      - --field=rounds={{inputs.parameters.rounds}}
      - --field=harness.train={{inputs.parameters.harnesses}}
      - --field=harness.held_out={{inputs.parameters.held_out_harnesses}}
      - --field=train.gpus={{inputs.parameters.train_gpus}}
      - --field=engine.gpus={{inputs.parameters.engine_gpus}}
      - --field=cluster.workers={{inputs.parameters.workers}}
      - --field=series={{inputs.parameters.series}}
      - --settings={{inputs.parameters.settings}}
      - --run={{inputs.parameters.run}}
      - --output=location=/tmp/outputs/location
      - --output=round_numbers=/tmp/outputs/round_numbers
      - --output=worker_numbers=/tmp/outputs/worker_numbers
      - --output=base_model=/tmp/outputs/base_model.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - default: train
        description: train, evaluate or synthesize.
        name: goal
      - default: HuggingFaceTB/SmolLM2-135M-Instruct
        description: A Hugging Face name, or s3://bucket/folder.
        name: model
      - default: builtin
        description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
        name: tasks
      - default: '2'
        description: How many times to rewrite tasks, train and evaluate.
        name: rounds
      - default: default
        description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The default is 18 white-box ones.
        name: harnesses
      - default: default
        description: Harnesses only to evaluate in, or none. The default is 18 other white-box ones.
        name: held_out_harnesses
      - default: '0'
        description: GPUs for each of the trainer's pods.
        name: train_gpus
      - default: '0'
        description: GPUs for each model server. With any, it is vLLM.
        name: engine_gpus
      - default: '1'
        description: How many pods share a stage's episodes.
        name: workers
      - default: none
        description: Runs with the same series name continue from one another. Set it for a schedule.
        name: series
      - default: none
        description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
        name: settings
      - default: new
        description: new, for a run under LORIMER_STORE, or s3://bucket/folder to resume one.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Check the settings, the store, MLflow and the cluster, and open the run.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: start
    outputs:
      artifacts:
      - archive:
          none: {}
        name: base_model
        path: /tmp/outputs/base_model.json
      parameters:
      - name: location
        valueFrom:
          path: /tmp/outputs/location
      - name: round_numbers
        valueFrom:
          path: /tmp/outputs/round_numbers
      - name: worker_numbers
        valueFrom:
          path: /tmp/outputs/worker_numbers
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - prepare
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --output=tasks=/tmp/outputs/tasks.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: base_model
        optional: true
        path: /tmp/inputs/base_model
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Put the tasks through the gate, hold some out, and score the base model.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: prepare
    outputs:
      artifacts:
      - archive:
          none: {}
        name: tasks
        path: /tmp/outputs/tasks.json
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - warm-start
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --output=checkpoint=/tmp/outputs/checkpoint.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: tasks
        optional: true
        path: /tmp/inputs/tasks
      - name: base_model
        optional: true
        path: /tmp/inputs/base_model
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Train on demonstrations, if the settings ask for any.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: warm-start
    outputs:
      artifacts:
      - archive:
          none: {}
        name: checkpoint
        path: /tmp/outputs/checkpoint.json
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - probe
      - --retries=2
      - --run={{inputs.parameters.run}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Score the warm start, and measure each task's pass rate.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: probe
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - failFast: true
    inputs:
      parameters:
      - name: run
      - name: image
      - name: worker_numbers
      - name: numbers
    name: rounds
    parallelism: 1
    steps:
    - - arguments:
          parameters:
          - name: run
            value: '{{inputs.parameters.run}}'
          - name: image
            value: '{{inputs.parameters.image}}'
          - name: worker_numbers
            value: '{{inputs.parameters.worker_numbers}}'
          - name: round
            value: '{{item}}'
        name: round
        template: round
        withParam: '{{inputs.parameters.numbers}}'
  - dag:
      tasks:
      - arguments:
          parameters:
          - name: run
            value: '{{inputs.parameters.run}}'
          - name: round
            value: '{{inputs.parameters.round}}'
          - name: image
            value: '{{inputs.parameters.image}}'
        name: curriculum
        template: curriculum
      - arguments:
          parameters:
          - name: run
            value: '{{inputs.parameters.run}}'
          - name: round
            value: '{{inputs.parameters.round}}'
          - name: image
            value: '{{inputs.parameters.image}}'
        dependencies:
        - curriculum
        name: synthesis
        template: synthesis
      - arguments:
          parameters:
          - name: run
            value: '{{inputs.parameters.run}}'
          - name: round
            value: '{{inputs.parameters.round}}'
          - name: image
            value: '{{inputs.parameters.image}}'
          - name: worker
            value: '{{item}}'
        dependencies:
        - synthesis
        name: rollout
        template: rollout
        withParam: '{{inputs.parameters.worker_numbers}}'
      - arguments:
          artifacts:
          - from: '{{tasks.synthesis.outputs.artifacts.tasks}}'
            name: tasks
          parameters:
          - name: run
            value: '{{inputs.parameters.run}}'
          - name: round
            value: '{{inputs.parameters.round}}'
          - name: image
            value: '{{inputs.parameters.image}}'
        dependencies:
        - synthesis
        name: train
        template: train
      - arguments:
          artifacts:
          - from: '{{tasks.train.outputs.artifacts.checkpoint}}'
            name: checkpoint
          parameters:
          - name: run
            value: '{{inputs.parameters.run}}'
          - name: round
            value: '{{inputs.parameters.round}}'
          - name: image
            value: '{{inputs.parameters.image}}'
        dependencies:
        - rollout
        - train
        name: evaluate
        template: evaluate
    inputs:
      parameters:
      - name: run
      - name: image
      - name: worker_numbers
      - name: round
    name: round
  - container:
      args:
      - stage
      - curriculum
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Choose which tasks to rewrite. Fails at once unless the round before is complete.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: curriculum
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - synthesis
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      - --output=tasks=/tmp/outputs/tasks.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Rewrite tasks, put them through the gate, and probe them.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: synthesis
    outputs:
      artifacts:
      - archive:
          none: {}
        name: tasks
        path: /tmp/outputs/tasks.json
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - rollout
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      - --worker={{inputs.parameters.worker}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: '1'
        description: Which worker, from 1.
        name: worker
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Run a share of each batch, one pod per episode, alongside train. Worker 1 runs the model server.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: rollout
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - train
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      - --output=checkpoint=/tmp/outputs/checkpoint.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 250m
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: tasks
        optional: true
        path: /tmp/inputs/tasks
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Start the trainer once there is a batch, and train on each batch, alongside rollout.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: train
    outputs:
      artifacts:
      - archive:
          none: {}
        name: checkpoint
        path: /tmp/outputs/checkpoint.json
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - evaluate
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      - --output=report=/tmp/outputs/report.html
      - --output=metrics=/tmp/outputs/metrics
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: checkpoint
        optional: true
        path: /tmp/inputs/checkpoint
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Score the round's checkpoint on held-out tasks.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: evaluate
    outputs:
      artifacts:
      - archive:
          none: {}
        name: report
        path: /tmp/outputs/report.html
      parameters:
      - name: metrics
        valueFrom:
          path: /tmp/outputs/metrics
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - judge
      - --retries=2
      - --run={{inputs.parameters.run}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: In a series, score the champion too, and decide what becomes of the new model.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: judge
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - publish
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --output=report=/tmp/outputs/report.html
      - --output=metrics=/tmp/outputs/metrics
      - --output=product=/tmp/outputs/product
      - --output=model=/tmp/outputs/model.json
      - --output=promoted=/tmp/outputs/promoted
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: tasks
        optional: true
        path: /tmp/inputs/tasks
      - name: base_model
        optional: true
        path: /tmp/inputs/base_model
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Write the model, the summary and the report, and register the model in MLflow.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: publish
    outputs:
      artifacts:
      - archive:
          none: {}
        name: report
        path: /tmp/outputs/report.html
      - archive:
          none: {}
        globalName: model
        name: model
        path: /tmp/outputs/model.json
      parameters:
      - globalName: metrics
        name: metrics
        valueFrom:
          path: /tmp/outputs/metrics
      - globalName: location
        name: product
        valueFrom:
          path: /tmp/outputs/product
      - globalName: promoted
        name: promoted
        valueFrom:
          path: /tmp/outputs/promoted
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  ttlStrategy:
    secondsAfterCompletion: 2592000
    secondsAfterFailure: 2592000
    secondsAfterSuccess: 2592000
