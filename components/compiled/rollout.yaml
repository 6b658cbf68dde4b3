# PIPELINE DEFINITION
# Name: lorimer-rollout-stage
# Description: Run a share of each batch, one pod per episode, alongside train. Worker 1 runs the model server.
# Inputs:
#    image: str
#    round: int
#    run: str
#    worker: int [Default: 1.0]
components:
  comp-rollout:
    executorLabel: exec-rollout
    inputDefinitions:
      parameters:
        round:
          description: The round, from 1.
          parameterType: NUMBER_INTEGER
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
        worker:
          defaultValue: 1.0
          description: Which worker, from 1.
          isOptional: true
          parameterType: NUMBER_INTEGER
deploymentSpec:
  executors:
    exec-rollout:
      container:
        args:
        - stage
        - rollout
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --round={{$.inputs.parameters['round']}}
        - --worker={{$.inputs.parameters['worker']}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 1.0
          memoryRequest: 2.147483648
          resourceCpuRequest: '1'
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Run a share of each batch, one pod per episode, alongside train. Worker
    1 runs the model server.
  name: lorimer-rollout-stage
root:
  dag:
    tasks:
      rollout:
        cachingOptions: {}
        componentRef:
          name: comp-rollout
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            round:
              componentInputParameter: round
            run:
              componentInputParameter: run
            worker:
              componentInputParameter: worker
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: rollout
  inputDefinitions:
    parameters:
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      round:
        description: The round, from 1.
        parameterType: NUMBER_INTEGER
      run:
        description: Where the run is stored, as `start` gave it.
        parameterType: STRING
      worker:
        defaultValue: 1.0
        description: Which worker, from 1.
        isOptional: true
        parameterType: NUMBER_INTEGER
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-rollout:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
